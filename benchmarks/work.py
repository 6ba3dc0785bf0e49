"""A piece of work that an op of ours and its peers all do."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import safeops
from benchmarks.bench import Bench
from benchmarks.figures import Figure, Row
from benchmarks.harness import OURS, Contender, Run, race, speedups

COPY = "copy"
_LARGE = 128e6


@dataclass(frozen=True)
class Work:
    runs: Mapping[str, Run]
    least_bytes: int  # Each input that is needed read once, and each result written once.
    copy_shape: Sequence[int] = ()  # Of a plain copy that stands beside it as the limit.
    between_bytes: int = 0  # What one op hands to the next, which `least_bytes` includes.


def measure(bench: Bench, table: str, work: Work, targets: Sequence[str] = (), brief: Collection[str] = ()) -> Row:
    contenders = {name: Contender(run) for name, run in work.runs.items()}
    if work.copy_shape:
        contenders[COPY] = Contender(bench.random(*work.copy_shape).clone, agrees=False)
    with safeops.configure(timing="deferred"):
        figures = speedups(race(bench, contenders, 0.7, brief=brief))
        safeops.check()
    figures["least bytes"] = Figure(work.least_bytes, "bytes")
    figures["their rate"] = Figure(work.least_bytes / figures[OURS].value, "bytes/s")
    return Row(table, figures, targets)


def lookup_targets(bench: Bench, rows: int, work: Work) -> list[str]:
    if not bench.on_gpu:
        return ["lookup"] if rows >= 1000 else []
    return ["lookup", "bandwidth"] if work.least_bytes >= _LARGE else ["lookup"]
