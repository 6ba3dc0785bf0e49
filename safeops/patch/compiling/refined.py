"""Where a graph needs something other than the table's check, to behave as eager mode does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from safeops.faults.sites import variant
from safeops.ops.guards import surely
from safeops.patch import checks
from safeops.patch.checks import Arguments, Check
from safeops.patch.compiling.state import current_tracer, state
from safeops.patch.labels import guard_labels, unfolded


def check_for(op: OpOverload, check: Check) -> Check:
    name = op._schema.name.removeprefix("aten::")
    if name in ("index_put_", "_index_put_impl_"):
        return _dropping_put
    return _labels if name in ("nll_loss_forward", "nll_loss2d_forward") else check


def _dropping_put(site: str, data: Tensor, indices: Sequence[Any], values: Tensor, *rest: Any, **_: Any) -> Arguments:
    """cache[:, :, positions] = new leaves the bad entries out."""
    index, dim = indices[-1] if indices else None, len(indices) - 1
    rows = values[(None,) * (data.dim() - values.dim())] if values.dim() < data.dim() else values
    single = index is not None and all(other is None for other in indices[:-1]) and not (rest and rest[0])
    if index is None or not single or not checks.rows_fit(data, dim, index, rows) or surely(data.numel() == 0):
        return checks.advanced(site, data, indices, values, *rest)
    safe = checks.advanced(variant(site, overwrites=False), data, indices)[1]
    if safe[-1] is not index:
        values = checks.without_bad_rows(data, dim, index, safe[-1], rows)
    return data, safe, values, *rest


def _labels(site: str, scores: Tensor, target: Tensor, weight: Any, reduction: int, ignore: int, **_: Any) -> Arguments:
    if not site or target.dtype != torch.int64 or target.dim() != 1 or scores.dim() != 2:
        return unfolded(checks.labels, site, scores, target, weight, reduction, ignore)
    tracer, labels, shifted = state.labels or (None, None, False)
    shape = labels.shape if labels is not None and tracer is current_tracer() else ()
    return scores, guard_labels(target, scores.shape[1], ignore, shape, shifted, site), weight, reduction, ignore


def in_plain_ops(op: OpOverload, args: Arguments) -> Any:
    """The result of one of our ops that needs no launch of its own, or NotImplemented."""
    if op is torch.ops.safeops.note_labels.default:
        state.labels = (current_tracer(), *args[:2]) if args[2] else None
        return None
    if op is not torch.ops.safeops.guard_index.default:
        return NotImplemented
    index, low, high, fill, ignored, ignore_above, _, site = args[:8]
    if site or index.dtype != torch.int64:
        return NotImplemented
    # A quiet guard fuses with the kernel that it protects, and goes when that does.
    valid = index >= low if ignore_above else (index >= low) & (index < high)
    for value in ignored:
        valid = valid | (index == value)
    return torch.where(valid, index, fill)
