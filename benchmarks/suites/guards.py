"""What `patch_torch()` adds to one call of a stock op or of a gate, on operands too small to matter."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import safeops
from benchmarks.bench import Bench, Cases
from benchmarks.figures import Row, added_seconds, duration
from benchmarks.harness import OURS, Contender, Run, Setting, race
from benchmarks.min_max import min_max_checks

_WARM_CALLS = 100


def _guarded(bench: Bench) -> dict[str, Run]:
    data, rows, index = bench.random(64, 64), bench.random(8, 64), torch.arange(8, device=bench.device)
    cache, column, certain = data.clone(), index[:, None], torch.eye(8, device=bench.device)

    def put() -> Tensor:
        cache[index] = rows
        return cache

    return {
        "F.embedding": partial(F.embedding, index, data),
        "index_select": partial(data.index_select, 0, index),
        "x[index]": lambda: data[index],
        "x[index] = y": put,
        "gather": partial(rows.gather, 1, column),
        "scatter": partial(rows.scatter, 1, column, 0.0),
        "scatter_add": partial(rows.scatter_add, 1, column, rows),
        "index_copy_": partial(cache.index_copy_, 0, index, rows),
        "cross_entropy": partial(F.cross_entropy, rows, index),
        "multinomial": partial(torch.multinomial, certain, 1),
    }


def _others(bench: Bench) -> dict[str, Run]:
    value, weight = bench.random(1), torch.nn.Parameter(bench.random(8))
    weight.grad = torch.zeros_like(weight)
    return {
        "gate: item()": lambda: value.item(),  # A method bound now would bypass the gate.
        "gate: to(), with nothing to do": lambda: value.to(bench.device),
        "gate: optimizer.step()": torch.optim.SGD([weight], lr=0.0).step,
        "not guarded: add": partial(torch.add, value, value),
    }


def _case(bench: Bench, run: Run, by_hand: bool) -> Iterator[Row]:
    def warm() -> None:
        for _ in range(bench.fit(_WARM_CALLS)):
            run()

    settings: dict[str, Setting] = {"stock": nullcontext, OURS: safeops.patch_torch}
    if by_hand:
        settings["min/max"] = min_max_checks
    samples = race(bench, {name: Contender(run, setting, warm) for name, setting in settings.items()}, 0.6, wall=True)
    stock = samples.pop("stock")
    added = {f"{name} adds": added_seconds(seconds, stock) for name, seconds in samples.items()}
    yield Row("guards", {"stock": duration(stock), **added})


def cases(bench: Bench) -> Cases:
    groups = ((_guarded(bench), True), (_others(bench), False))
    return {name: partial(_case, bench, run, by_hand) for runs, by_hand in groups for name, run in runs.items()}
