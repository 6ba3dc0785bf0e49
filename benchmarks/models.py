"""Whole steps of a dense and an MoE model, with random weights."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.bench import Bench

NEW_TOKENS = 8
_SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "moe_intermediate_size": 192,
}
_NARROW = dict(zip(_SMOLLM2, (256, 32, 64, 2, 1, 16), strict=True))
_LAYERS = {"dense": 30, "MoE": 8}
_BATCHES = {"training": ((1, 128), (8, 1024)), "prefill": ((1, 128), (8, 1024)), "decode": ((1, 8), (1, 8))}


@dataclass(frozen=True)
class Plan:
    model: str
    phase: str
    layers: int
    batch: int
    length: int
    narrow: bool

    def __str__(self) -> str:
        tokens = f"{NEW_TOKENS} new tokens" if self.phase == "decode" else f"{self.batch} x {self.length} tokens"
        return f"{self.phase}, {self.model}, {self.layers} layers{' of width 32' * self.narrow}, {tokens}"


def plan(bench: Bench, model: str, phase: str, *, narrow: bool) -> Plan:
    layers = {"full": _LAYERS[model], "quick": 2, "tiny": 1}[bench.size]
    batch, length = (1, 8) if narrow else bench.pick(*_BATCHES[phase])
    return Plan(model, phase, layers, batch, bench.fit(length, least=8), narrow or bench.size == "tiny")


def _build(bench: Bench, plan: Plan) -> Any:
    shape = {**(_NARROW if plan.narrow else _SMOLLM2), "num_hidden_layers": plan.layers}
    common = {**shape, "tie_word_embeddings": True, "eos_token_id": None, "pad_token_id": None}
    if plan.model == "dense":
        config = transformers.LlamaConfig(**common)
    else:
        config = transformers.Qwen3MoeConfig(**common, num_experts=32, num_experts_per_tok=4)
    with bench.device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=bench.dtype)


class Step:
    """Every call does the same work and gives the same result."""

    def __init__(self, bench: Bench, plan: Plan) -> None:
        torch.manual_seed(0)
        self._model = _build(bench, plan).train(plan.phase == "training")
        self._ids = bench.indices(self._model.config.vocab_size, plan.batch, plan.length)
        self._mask = torch.ones_like(self._ids)
        # At a rate of zero AdamW does all of its work, and the routing stays as it is.
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=0.0, fused=True)
        self._run = {"training": self._train, "prefill": self._prefill, "decode": self._decode}[plan.phase]

    def __call__(self) -> Tensor:
        return self._run()

    def held_bytes(self) -> int:
        """The weights and the optimizer's state."""
        state = (value for values in self._optimizer.state.values() for value in values.values())
        return sum(tensor.nbytes for tensor in (*self._model.parameters(), *state))

    def _train(self) -> Tensor:
        loss: Tensor = self._model(self._ids, attention_mask=self._mask, labels=self._ids, use_cache=False).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def _prefill(self) -> Tensor:
        with torch.no_grad():
            logits: Tensor = self._model(self._ids, attention_mask=self._mask, logits_to_keep=1).logits
        return logits

    def _decode(self) -> Tensor:
        logits: tuple[Tensor, ...] = self._model.generate(
            self._ids,
            attention_mask=self._mask,
            max_new_tokens=NEW_TOKENS,
            do_sample=True,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        return logits[0]  # The later ones depend on what was drawn.
