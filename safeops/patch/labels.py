"""Labels: where they enter a transformers model, and which of them a loss has flattened.

A stock loss is guarded in the dispatcher, with its true class count and ignore_index. A fused one (Liger, trl) reads
labels in a kernel of its own, so a model whose forward or loss has been replaced has its labels checked here.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from safeops.faults.owners import current
from safeops.faults.sites import QUIET, variant
from safeops.gates.replacing import wrapping
from safeops.ops.guards import safe_index
from safeops.patch.checks import Arguments, Check

IGNORE_INDEX = -100
# A forward of somebody's own may give small negative labels a meaning: another ignore_index, an image's place.
_LEAST_MARKER = -1000


@dataclass
class _Running:
    """The labels of the model that is running."""

    shape: torch.Size
    shifted: bool  # The loss pairs each token with the next label.
    met_stock_loss: bool = False


def in_the_users_shape(check: Check) -> Check:
    """Losses reshape their targets. Report a position, and the batch's rows, as the user passed them."""

    def labels(site: str, scores: Tensor, target: Tensor, *rest: Any, **kwargs: Any) -> Arguments:
        running = current().labels
        if isinstance(running, _Running):
            running.met_stock_loss = True
            if target.dim() == 1 and len(running.shape) == 2 and running.shape[0] and target.is_contiguous():
                return _as_a_batch(check, running, site, scores, target, *rest)
        if target.dim() == 3 and target.shape[1] == 1:  # nll_loss folds any number of axes into (batch, 1, rest).
            base = target._base
            folded = base is not None and base.numel() == target.numel() and base.shape[:1] == target.shape[:1]
            seen = target.reshape(base.shape) if base is not None and folded else target.squeeze(1)
            return scores, check(site, scores, seen, *rest)[1].reshape(target.shape), *rest
        return check(site, scores, target, *rest, **kwargs)

    return labels


def _as_a_batch(check: Check, running: _Running, site: str, scores: Tensor, target: Tensor, *rest: Any) -> Arguments:
    batch, length = running.shape
    if target.numel() not in (batch * length, batch * (length - 1)) or not target.numel():
        return check(site, scores, target, *rest)
    sliced = target.numel() != batch * length
    # The causal loss pads the labels with one column before it drops the first.
    site = variant(site, shifted=True, padded=not sliced) if sliced or running.shifted else site
    return scores, check(site, scores, target.view(batch, -1), *rest)[1].view(-1), *rest


@wrapping
def watching_labels(original: Callable[..., Any], self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Around a model's __call__."""
    if torch.compiler.is_dynamo_compiling():
        return original(self, *args, **kwargs)
    owner, labels = current(), kwargs.get("labels")
    before = owner.differentiating, owner.labels
    owner.differentiating = torch.is_grad_enabled()
    try:
        if before[1] is not None or type(labels) is not Tensor or labels.dtype != torch.int64:
            return original(self, *args, **kwargs)
        model = self.get_base_model() if hasattr(type(self), "get_base_model") else self  # PEFT calls forward itself.
        name = "shift_labels" if type(kwargs.get("shift_labels")) is Tensor else "labels"
        causal = name == "labels" and _is_causal(model)
        running = owner.labels = _Running(kwargs[name].shape, causal and _uses_shared_loss(type(model)))
        classes = _classes_if_fused(model) if labels.dim() else None
        if classes is None:
            return original(self, *args, **kwargs)
        given, ignored = kwargs[name], (kwargs.get("ignore_index", IGNORE_INDEX),)
        kwargs[name] = safe_index(given, classes, QUIET, low=_LEAST_MARKER, ignored=ignored, fill=ignored[0])
        result = original(self, *args, **kwargs)
        # Only now, so that an id that is also an input is reported at the embedding.
        read = given[..., 1:] if causal else given
        if running.met_stock_loss:  # It has judged the markers.
            read = read.masked_fill((read < 0) & (read >= _LEAST_MARKER), ignored[0])
        safe_index(read, classes, variant("nll_loss", shifted=causal), ignored=ignored, fill=ignored[0])
        return result
    finally:
        owner.differentiating, owner.labels = before


def _is_causal(model: Any) -> bool:
    return hasattr(model, "generate") and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)


@functools.lru_cache(maxsize=64)
def _uses_shared_loss(model_class: Any) -> bool:
    return "loss_function" in getattr(getattr(inspect.unwrap(model_class.forward), "__code__", None), "co_names", ())


def _is_from(package: str, function: Any) -> bool:
    """By where its code lies: functools.wraps copies everything else."""
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return code is not None and f"/{package}/" in code.co_filename


def _is_stock(forward: Any) -> bool:
    while forward is not None:
        forward = getattr(forward, "__func__", forward)
        inner = getattr(forward, "__wrapped__", None)
        if inner is None:
            return _is_from("transformers", forward)
        plumbing = isinstance(forward, functools.partial) or not inspect.isfunction(forward)
        if not (plumbing or any(_is_from(package, forward) for package in ("transformers", "accelerate", "torch"))):
            return False
        forward = inner
    return False


def _classes_if_fused(model: Any) -> int | None:
    """The vocabulary's size, for a language model whose loss may bypass the dispatcher."""
    if not hasattr(type(model), "loss_function"):
        return None
    own_loss = vars(model).get("_loss_function")
    losses = sys.modules["transformers.loss.loss_utils"]
    home = sys.modules.get(type(model).__module__)
    if (
        _is_stock(model.forward)
        and _is_stock(own_loss or losses.LOSS_MAPPING.get(getattr(model, "loss_type", None), losses.ForCausalLMLoss))
        and _is_stock(losses.fixed_cross_entropy)
        and _is_from("torch", nn.functional.cross_entropy)
        and _is_from("torch", getattr(home, "CrossEntropyLoss", nn.CrossEntropyLoss).forward)
    ):
        return None
    head = model.get_output_embeddings()
    rows = getattr(head, "out_features", None)
    # Under tensor parallelism the head holds one shard of the vocabulary.
    return max(rows, getattr(model.config.get_text_config(), "vocab_size", 0)) if isinstance(rows, int) else None
