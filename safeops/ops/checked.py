"""Checks for users' own kernels."""

from collections.abc import Collection

import torch
from torch import Tensor

from safeops import _native
from safeops.faults.sites import site
from safeops.ops.arguments import INDEX_DTYPES, INTEGER_DTYPES, ignored_values, integer, require_dims, require_dtype
from safeops.ops.guards import guard_offsets, safe_index

_OFFSETS = site("checked_offsets", "offsets")


def checked_index(index: Tensor, high: int, *, low: int = 0, ignore: int | Collection[int] | None = None) -> Tensor:
    """Record any entry outside low <= v < high that is not `ignore`, and return a copy without such entries.

    They become `ignore` if there is one, so that the kernel skips them, and otherwise the valid value nearest to 0.
    The copy is contiguous.
    """
    op = "checked_index"
    require_dtype(op, "index", index, INTEGER_DTYPES)
    low = integer(op, "low", low)
    high = integer(op, "high", high, least=low)
    ignored = ignored_values(op, ignore, _native.max_ignored)
    limits = torch.iinfo(index.dtype)
    fill = ignored[0] if ignored and limits.min <= ignored[0] <= limits.max else max(low, min(0, high - 1))
    if not limits.min <= fill <= limits.max:
        raise ValueError(f"{op}: no value from {low} to {high - 1} fits in {index.dtype}")
    # Hand-written kernels seldom look at strides.
    return safe_index(index, high, op, low=low, ignored=ignored, fill=fill).contiguous()


def checked_offsets(cu_seqlens: Tensor, total: int) -> Tensor:
    """Record offsets that do not start at 0, that decrease or that pass `total`, and return a copy that does none."""
    op = "checked_offsets"
    require_dtype(op, "cu_seqlens", cu_seqlens, INDEX_DTYPES)
    require_dims(op, "cu_seqlens", cu_seqlens, 1, "(sequences + 1,)")
    return guard_offsets(cu_seqlens, min(integer(op, "total", total, least=0), 2**63 - 2), True, _OFFSETS)
