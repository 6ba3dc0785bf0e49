"""configure()."""

import operator
import os
import threading
from types import TracebackType
from typing import Any, Literal

import torch

from safeops.faults.notices import Tally, tallies
from safeops.faults.settings import settings
from safeops.gates.installing import GATES, let_go_of_gates

_UNCHANGED: Any = type("Unchanged", (), {"__repr__": lambda _: "<unchanged>"})()
_lock = threading.RLock()
_holding_gates = False


class _Configured:
    """The settings are in force already. As a context manager, this puts the earlier ones back."""

    def __init__(self, before: dict[str, Any]) -> None:
        self._before = before

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        _apply(self._before)


def configure(
    on_fault: Literal["raise", "skip"] = _UNCHANGED,
    timing: Literal["auto", "immediate", "deferred"] = _UNCHANGED,
    max_skips: int | None = _UNCHANGED,
    log: str | os.PathLike[str] | None = _UNCHANGED,
    group: "torch.distributed.ProcessGroup | Literal['world'] | None" = _UNCHANGED,
) -> _Configured:
    """Change the settings that are given, for the whole process; in a `with`, until the block ends.

    on_fault: "raise", or "skip" to warn and drop the optimizer step that the fault fed.
    timing: "immediate" raises from the call, "deferred" at the next gate. "auto" defers on CUDA if a gate will follow.
    max_skips: how many steps may be dropped before the run stops with an error; None for no limit.
    log: a file to which each fault is appended as a line of JSON.
    group: the process group, or "world", whose ranks all step together and so can raise or skip together.
    """
    given = {"on_fault": on_fault, "timing": timing, "max_skips": max_skips, "log": log, "group": group}
    changes = {name: _CHECKS[name](value) for name, value in given.items() if value is not _UNCHANGED}
    return _Configured(_apply(changes))


def _apply(changes: dict[str, Any]) -> dict[str, Any]:
    global _holding_gates
    with _lock:
        before = {name: getattr(settings, name) for name in changes}
        for name, value in changes.items():
            setattr(settings, name, value)
        if "on_fault" in changes or "max_skips" in changes:
            tallies.recent = Tally()
        needs_gates = settings.timing == "deferred" or settings.on_fault == "skip" or settings.group is not None
        if needs_gates != _holding_gates:
            _holding_gates = needs_gates
            GATES.hold() if needs_gates else let_go_of_gates()
        return before


def _one_of(name: str, *choices: str) -> Any:
    def checked(value: object) -> object:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"configure: {name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        return value

    return checked


def _max_skips(value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"configure: max_skips must be an integer or None, not {value!r}")
    if value < 0:
        raise ValueError(f"configure: max_skips must be 0 or more, not {value}")
    return operator.index(value)


def _log(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"configure: log must be a path or None, not {value!r}")
    if not os.fspath(value):
        raise ValueError("configure: log is an empty path; pass None for no log")
    return os.path.abspath(os.path.expanduser(os.fsdecode(value)))


def _group(value: object) -> object:
    distributed = torch.distributed
    if (
        value is None
        or value == "world"
        or (distributed.is_available() and isinstance(value, distributed.ProcessGroup))
    ):
        return value
    raise TypeError(f'configure: group must be a ProcessGroup that this rank is in, "world" or None, not {value!r}')


_CHECKS = {
    "on_fault": _one_of("on_fault", "raise", "skip"),
    "timing": _one_of("timing", "auto", "immediate", "deferred"),
    "max_skips": _max_skips,
    "log": _log,
    "group": _group,
}
