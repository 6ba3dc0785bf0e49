"""Ops, syncs and bytes, ours and the peers'. They are counted on CPU tensors, whatever the run's device."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import safeops
from benchmarks.bench import Bench, Cases
from benchmarks.counting import allocations, ops_and_syncs
from benchmarks.figures import Figure, Row
from benchmarks.harness import OURS, Run, require_agreement
from benchmarks.suites import embedding, index_select, moe, varlen
from benchmarks.work import Work


def _result_bytes(result: object) -> int:
    return sum(part.nbytes for part in (result if isinstance(result, tuple) else (result,)) if isinstance(part, Tensor))


def _count(work: Work, run: Run, result: object) -> dict[str, Figure]:
    ops, syncs = ops_and_syncs(run)
    allocated = sum(size for size in allocations(run) if size > 0)
    scratch = max(allocated - _result_bytes(result) - work.between_bytes, 0)  # It is written once and read once.
    return {
        "ops": Figure(ops, "count"),
        "syncs": Figure(syncs, "count"),
        "bytes moved over the least": Figure(1 + 2 * scratch / work.least_bytes, "ratio"),
    }


def _case(make: Callable[[], Work], targets: list[str]) -> list[Row]:
    work = make()
    with safeops.configure(timing="deferred"), moe.without_matmuls():
        expected = work.runs[OURS]()
        for name, run in work.runs.items():
            require_agreement(name, run(), expected)
        counts = {name: _count(work, run, expected) for name, run in work.runs.items()}
    return [Row("launches", figures, targets if name == OURS else (), name) for name, figures in counts.items()]


def cases(bench: Bench) -> Cases:
    bench = dataclasses.replace(bench, device=torch.device("cpu"))
    ids, tokens, length = bench.fit(4096), bench.fit(256), bench.fit(512, least=4)
    works: dict[str, tuple[Callable[[], Work], list[str]]] = {
        "embedding": (partial(embedding.lookup, bench, ids, 768, "Zipf", train=False), []),
        "embedding + backward": (partial(embedding.lookup, bench, ids, 768, "Zipf", train=True), []),
        "index_select": (partial(index_select.selection, bench, ids, (ids, 768), 0), []),
        "unpad + pad": (partial(varlen.round_trip, bench, 8, length, 768, train=False), ["unpad syncs"]),
        "varlen_index_select": (partial(varlen.reordering, bench, tokens, 768, skewed=False), []),
        "MoE": (partial(moe.routing, bench, moe.QWEN, tokens, train=False), ["moe syncs"]),
        "MoE + backward": (partial(moe.routing, bench, moe.QWEN, tokens, train=True), ["moe syncs"]),
    }
    return {name: partial(_case, *work) for name, work in works.items()}
