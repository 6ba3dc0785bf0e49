"""Hooks the step decision into every torch optimizer, and notices zero_grad()."""

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from safeops.diagnosis.sighting import Sighting
from safeops.faults.errors import SafeOpsError
from safeops.faults.owners import current
from safeops.faults.taints import parameters_of, stepped
from safeops.gates.replacing import replace, wrapping
from safeops.gates.steps import decide, decided

_Call = tuple[tuple[Any, ...], dict[str, Any]]
_STEP_WRAPPER = Optimizer.profile_hook_step(print).__code__


class _Steps:
    """Numbers the steps of a plain training loop, from 1."""

    def __init__(self, optimizer: Optimizer) -> None:
        # A resumed optimizer knows how far it had come.
        taken = next(iter(optimizer.state.values()), {})
        self.done = int(taken.get("step", 0)) if isinstance(taken, dict) else 0

    def step(self) -> int | None:
        return self.done + 1

    def dataset_rows(self, sighting: Sighting) -> list[int] | None:
        return None


class _Snapshot:
    """Some optimizers count steps, or make their state, even when there are no gradients."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.groups = [dict(group) for group in optimizer.param_groups]
        self.state = {key: dict(value) if type(value) is dict else value for key, value in optimizer.state.items()}

    def restore(self, optimizer: Optimizer) -> None:
        for group, before in zip(optimizer.param_groups, self.groups, strict=True):
            group.clear()
            group.update(before)
        optimizer.state.clear()
        optimizer.state.update(self.state)


_steps: weakref.WeakKeyDictionary[Optimizer, _Steps] = weakref.WeakKeyDictionary()
_to_restore: weakref.WeakKeyDictionary[Optimizer, _Snapshot] = weakref.WeakKeyDictionary()


def follow(optimizer: Optimizer) -> _Steps:
    """Make this optimizer's count the step that errors name, unless a training loop has a better one."""
    if optimizer not in _steps:
        stepped.add(optimizer)
        _steps[optimizer] = _Steps(optimizer)
    strand = current().strand
    if strand.progress is None or isinstance(strand.progress, _Steps):
        strand.progress = _steps[optimizer]
    return _steps[optimizer]


@torch._disable_dynamo
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    steps = follow(optimizer)
    _to_restore.pop(optimizer, None)
    # The hook runs before a closure's forward, so the decision has to wait for that.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _gated_closure(optimizer, kwargs["closure"], steps)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _gated_closure(optimizer, args[1], steps), *args[2:]), kwargs
    try:
        if decided[optimizer] if optimizer in decided else decide(optimizer):
            _to_restore[optimizer] = _Snapshot(optimizer)
    finally:
        steps.done += 1
    return None


def _gated_closure(optimizer: Optimizer, closure: Callable[[], Any], steps: _Steps) -> Callable[[], Any]:
    before, number = _Snapshot(optimizer), steps.done

    def closure_then_gate() -> Any:
        steps.done = number
        try:
            loss = closure()
            if decide(optimizer):
                _to_restore[optimizer] = before
        except SafeOpsError:
            before.restore(optimizer)
            raise
        finally:
            steps.done = number + 1
        return loss

    return closure_then_gate


@torch._disable_dynamo
def _after_step(optimizer: Optimizer, *_: object) -> None:
    if snapshot := _to_restore.pop(optimizer, None):
        snapshot.restore(optimizer)


def inside_a_step() -> bool:
    """An optimizer's own reads, such as AdamW's .item(), come when some weights have moved and others not."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "closure_then_gate":
        if frame.f_code is _STEP_WRAPPER:
            return True
        frame = frame.f_back
    return False


def _zero_grad(original: Callable[..., None], holder: Optimizer | torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    original(holder, *args, **kwargs)
    if not torch.compiler.is_dynamo_compiling() and (taint := current().strand.taint):
        taint.gradients_zeroed(parameters_of(holder) if isinstance(holder, Optimizer) else holder.parameters())


def install(undo: ExitStack) -> None:
    undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    undo.callback(register_optimizer_step_post_hook(_after_step).remove)
    for holder in (Optimizer, torch.nn.Module):
        undo.callback(replace(holder, "zero_grad", wrapping(_zero_grad)))
