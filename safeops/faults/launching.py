"""The host's part in every checked launch: choose the ledger before, and with immediate timing look at it after."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

import torch
import torch.utils.checkpoint

from safeops._native import Ledger
from safeops.faults import sites
from safeops.faults.callers import OWN_FOLDER
from safeops.faults.captures import is_capturing
from safeops.faults.owners import Owner, current, scope_owner
from safeops.faults.settings import settings
from safeops.faults.verdicts import deliver, in_data_worker, raise_fault

_Result = TypeVar("_Result")

ON_DEVICE = 2  # A native launch's outcome. 0 is nothing to see, and 1 a fault flagged on the host.

_graph_task = torch._C._current_graph_task_id
_grad_enabled = torch.is_grad_enabled
_forward_grad_enabled = torch._C._is_fwd_grad_enabled
_numbers = sites.numbers
_trainer: Owner | None = None  # Backward may run on another thread, and belongs to the last forward.
_awaiting_backward: list[Owner] = []  # Known only while the gates are in.


class _Guarding(threading.local):
    # For a launch that guards another op: asked before a fault is reported at once, and may raise in its place.
    before_report: Callable[[], None] | None = None


guarding = _Guarding()


def launch(kernel: Callable[..., tuple[int, _Result]], site: str, *operands: object) -> _Result:
    global _trainer
    if not site:
        return kernel(None, *operands)[1]
    number = _numbers.get(site) or sites.register(site)
    if _graph_task() >= 0:
        return kernel(_watch_in_backward(number), *operands)[1]
    owner = current()
    training = _grad_enabled() or owner.differentiating or number & sites.TRAINING
    if training or (not _forward_grad_enabled() and _in_recorded_function()):
        _trainer, owner.strand.trains = owner, True
        outcome, result = kernel((owner.ledgers[1], number | sites.TRAINING), *operands)
    else:
        outcome, result = kernel((owner.ledgers[0], number), *operands)
    if not outcome:
        return result
    timing = settings.timing
    if outcome == ON_DEVICE:
        deferred = timing == "deferred" or (timing == "auto" and (settings.patched or owner.parent is not None))
    else:
        deferred = timing == "deferred"
    if deferred and not in_data_worker():
        return result
    if guarding.before_report is not None:
        guarding.before_report()
    if fault := owner.collect():
        deliver(owner, fault, in_time=True)
    return result


def raise_now() -> None:
    """For a fault that leaves nothing safe to go on with, whatever the timing and on_fault."""
    owner = current()
    if can_raise():
        if fault := owner.collect():
            raise_fault(owner, fault.with_sighting(overwrote=False))
        if owner.held:
            raise_fault(owner, owner.held, logged=True)


def in_backward() -> bool:
    return bool(_graph_task() >= 0)


def running_backward(original: Callable[..., _Result], *args: object, **kwargs: object) -> _Result:
    """Around the engine's call. The last forward alone is a poor guide: a prefetching thread indexes tensors too."""
    if in_backward():
        return original(*args, **kwargs)
    owner = current()
    _awaiting_backward.append(owner)
    try:
        return original(*args, **kwargs)
    finally:
        _awaiting_backward.remove(owner)


def _forwards_owner() -> Owner | None:
    """A thread that has run no forward of its own is running backward for another."""
    waiting = [owner for owner in tuple(_awaiting_backward) if owner.strand.trains]
    for likely in (current(), _trainer):
        if likely is not None and any(owner.strand is likely.strand for owner in waiting):
            return likely
    return waiting[-1] if waiting else _trainer


@contextmanager
def as_the_forwards_owner() -> Iterator[None]:
    """On CUDA, gradient hooks run on autograd's own thread, which knows nothing of the step that it works for."""
    if not in_backward() or not isinstance(threading.current_thread(), threading._DummyThread):
        yield
        return
    token = scope_owner.set(_forwards_owner())
    try:
        yield
    finally:
        scope_owner.reset(token)


def can_raise() -> bool:
    """An error in backward would leave gradients half made, and a wait during capture would abort it."""
    return not in_backward() and not is_capturing()


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _in_recorded_function() -> bool:
    """Function.forward turns gradients off, but its results are trained on if its node is part of a graph."""
    if torch.is_inference_mode_enabled():
        return False
    met_one = False
    for frame in _callers():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            # With setup_context, forward is not shown its node: assume the worst.
            if not isinstance(context, torch._C._FunctionBase) or context.next_functions:
                return True
            met_one = True
    return not met_one


_COMPILED_BACKWARD = ("_aot_autograd/runtime_wrappers.py", "_dynamo/compiled_autograd.py")


def _watch_in_backward(number: int) -> tuple[Ledger, int] | None:
    """torch's own formulas and a checkpoint's recompute only meet indices that forward has checked."""
    written_by_someone = False
    for frame in _callers():
        code = frame.f_code
        if code.co_name == "_engine_run_backward":
            break
        if code.co_filename == torch.utils.checkpoint.__file__:
            return None
        if code.co_filename.endswith(_COMPILED_BACKWARD) and not number & sites.IN_BACKWARD:
            return None
        written_by_someone = written_by_someone or not code.co_filename.startswith(OWN_FOLDER)
    if not written_by_someone:
        return None
    owner = current()
    if owner.parent is None:  # Outside a scope, this may be autograd's own thread.
        owner = (_forwards_owner() or owner).nearest_open()
    # Only the graph of a forward that has been reported can echo its fault.
    taint, node = owner.strand.taint, torch._C._current_autograd_node()
    is_later = taint is not None and node is not None and node._sequence_nr() >= taint.later_nodes
    return owner.ledgers[1], number & ~sites.IN_BACKWARD | sites.TRAINING | (0 if is_later else sites.IN_BACKWARD)
