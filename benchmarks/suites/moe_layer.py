"""A whole MoE block of transformers, router included: patched, and stock with each of its two paths."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import safeops
from benchmarks.bench import Bench, Cases
from benchmarks.figures import Row
from benchmarks.harness import OURS, Contender, race, speedups, with_gradients
from benchmarks.suites.moe import EAGER, MIXTRAL, QWEN, SORTED, Shape


def _block(bench: Bench, shape: Shape, width: int, *, learns: bool) -> Any:
    common = {"hidden_size": shape.hidden, "num_experts_per_tok": shape.top_k}
    with torch.device("meta"):
        if shape is MIXTRAL:
            config = transformers.MixtralConfig(**common, num_local_experts=shape.experts, intermediate_size=width)
            block = MixtralSparseMoeBlock(config)
        else:
            config = transformers.Qwen3MoeConfig(**common, num_experts=shape.experts, moe_intermediate_size=width)
            block = Qwen3MoeSparseMoeBlock(config)
    weights = {name: bench.random(*empty.shape, scale=0.02) for name, empty in block.state_dict().items()}
    block.load_state_dict(weights, assign=True)
    block.experts.requires_grad_(learns)
    return block


@contextmanager
def _using(block: Any, implementation: str, *, patched: bool = False) -> Iterator[None]:
    block.experts.config._experts_implementation = implementation
    with safeops.patch_transformers() if patched else nullcontext():
        yield


def _case(bench: Bench, shape: Shape, width: int, tokens: int, train: bool) -> Iterator[Row]:
    block = _block(bench, shape, width, learns=bench.on_gpu)
    states = bench.random(1, tokens, shape.hidden).requires_grad_(train)
    inputs = [states, *(weight for weight in block.parameters() if weight.requires_grad)]
    infer = torch.no_grad()(block)
    run = with_gradients(partial(block, states), inputs, torch.randn_like(states)) if train else partial(infer, states)
    warm = partial(infer, states[:, :1])
    contenders = {
        OURS: Contender(run, partial(_using, block, "grouped_mm", patched=True), warm),
        SORTED: Contender(run, partial(_using, block, "grouped_mm"), warm),
        EAGER: Contender(run, partial(_using, block, "eager"), warm),
    }
    yield Row("moe_layer", speedups(race(bench, contenders, 3, wall=True, brief=[EAGER])))


def cases(bench: Bench) -> Cases:
    found: Cases = {}
    for shape in (MIXTRAL, QWEN):
        for train in (False, True):
            tokens = bench.fit(bench.pick(256, 4096), least=2) if train else 1
            narrowing = 8 if train and shape is MIXTRAL and not bench.on_gpu else 1
            width = bench.fit(shape.expert_width // narrowing, least=8)
            name = f"{shape.name}, {'training' if train else 'decode'}, {tokens:,} x {shape.hidden}"
            name += f", experts {width} wide for {shape.expert_width}" * (width != shape.expert_width)
            # For each expert, the eager loop's backward fills a gradient the size of all of them.
            name += ", experts frozen" * (train and not bench.on_gpu)
            found[name] = partial(_case, bench, shape, width, tokens, train)
    return found
