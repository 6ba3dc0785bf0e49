"""What a piece of work does, rather than how long it takes: its ops, its reads on the host, and its allocations."""

import gc
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.bench import Bench
from benchmarks.harness import Run

_NO_KERNEL = frozenset(("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "_local_scalar_dense"))
# These give the host a value, or a size that depends on the data.
_WAITING = frozenset(("_local_scalar_dense", "nonzero", "masked_select", "bincount", "_unique2", "equal"))


class Intercepted(TorchDispatchMode):
    """Hands every op, with a call that runs it and its arguments, to `around`."""

    def __init__(self, around: Callable[[Any, Run, tuple[Any, ...]], object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._around = around

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(func, lambda: func(*args, **(kwargs or {})), args)


class _Lists(TorchFunctionMode):
    """`tolist` is a read that never enters the dispatcher."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += getattr(func, "__name__", "") == "tolist"
        return func(*args, **(kwargs or {}))


def ops_and_syncs(run: Run) -> tuple[int, int]:
    """Ops that compute something, and calls that would wait for a GPU."""
    names: list[str] = []

    def note(op: Any, call: Run, _: object) -> object:
        if not op.is_view:
            names.append(op.overloadpacket.__name__)
        return call()

    lists = _Lists()
    with lists, Intercepted(note):
        run()
    return sum(name not in _NO_KERNEL for name in names), lists.count + sum(name in _WAITING for name in names)


def allocations(run: Run) -> list[int]:
    """The bytes that torch takes on the CPU, in order, also inside an op. What it gives back is negative."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler prints each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def peak_bytes(bench: Bench, run: Run) -> int:
    """The most that torch holds during `run`, over what it held before."""
    gc.collect()  # Or what an earlier run left behind would be freed during this one.
    if not bench.on_gpu:
        return max(itertools.accumulate(allocations(run), initial=0))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - before
