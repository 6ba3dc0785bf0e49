"""GradScaler: decide before it unscales. An error after that would leave the next step's gradients scaled."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from safeops.gates.optimizers import follow
from safeops.gates.replacing import replace, wrapping
from safeops.gates.steps import decide_early, decided


def _is_dropped(scaler: GradScaler, optimizer: Optimizer) -> bool:
    if not scaler.is_enabled() or not isinstance(optimizer, Optimizer):
        return False
    follow(optimizer)
    return decide_early(optimizer)


def _unscale(original: Callable[..., None], scaler: GradScaler, optimizer: Optimizer) -> None:
    _is_dropped(scaler, optimizer)
    original(scaler, optimizer)


def _step(original: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    try:
        if not _is_dropped(scaler, optimizer):
            return original(scaler, optimizer, *args, **kwargs)
        scaler._per_optimizer_states[id(optimizer)]["stage"] = OptState.STEPPED
        follow(optimizer).done += 1
        return None
    finally:
        decided.pop(optimizer, None)


def _update(original: Callable[..., None], scaler: GradScaler, new_scale: Any = None) -> None:
    states = scaler._per_optimizer_states if scaler.is_enabled() else {}
    for optimizer in [optimizer for optimizer in decided if id(optimizer) in states]:
        del decided[optimizer]  # The caller unscaled, and then chose not to step.
    # A dropped step has checked no gradient, and says nothing about the scale.
    if new_scale is None and states and not any(state["found_inf_per_device"] for state in states.values()):
        states.clear()
    else:
        original(scaler, new_scale)


def install(undo: ExitStack) -> None:
    for name, around in (("unscale_", _unscale), ("step", _step), ("update", _update)):
        undo.callback(replace(GradScaler, name, wrapping(around)))  # type: ignore[arg-type]
