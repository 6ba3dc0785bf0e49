"""Stock ops that run on our own kernels once patched. Each returns None to leave a call to the guard and to stock."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops.faults.sites import variant
from safeops.ops.arguments import INDEX_DTYPES, REAL_DTYPES
from safeops.ops.guards import MOST_STRIDED_AXES
from safeops.ops.registry import direct
from safeops.ops.rows import NO_SKIP, gather_rows, scatter_rows, sum_rows
from safeops.patch.checks import rows_fit
from safeops.patch.refusals import is_alias_of

_gather, _sum = direct(gather_rows), direct(sum_rows)
# Every dtype that DLPack has described from its first version; the rest go to stock.
_COPIED = frozenset((*REAL_DTYPES, *INDEX_DTYPES, torch.int16, torch.int8, torch.uint8, torch.bool, torch.complex64))


def _can_index(data: Tensor, index: Tensor) -> bool:
    return index.dtype in INDEX_DTYPES and data.dtype in _COPIED and data.device == index.device


def embedding(site: str, weight: Tensor, ids: Tensor, *_: Any) -> Tensor | None:
    if weight.dim() != 2 or not _can_index(weight, ids):
        return None
    return _gather(weight, ids, 0, site, NO_SKIP, False, False)


def embedding_gradient(site: str, grad: Tensor, ids: Tensor, rows: int, padding_idx: int, mean: bool) -> Tensor | None:
    if grad.dtype not in REAL_DTYPES or not _can_index(grad, ids) or grad.shape[:-1] != ids.shape or not grad.dim():
        return None
    return _sum(grad.reshape(ids.numel(), grad.shape[-1]), ids, rows, padding_idx, mean)


def index_select(site: str, data: Tensor, dim: int, index: Tensor) -> Tensor | None:
    dims = data.dim()
    if index.dim() != 1 or not -dims <= dim < dims or not data.numel() or not _can_index(data, index):
        return None
    return _gather(data, index, dim % dims, site, NO_SKIP, False, False)


def _can_scatter(data: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    """Stock refuses overlap, and orders repeated indices when it has to be deterministic."""
    return (
        _can_index(data, index)
        and rows_fit(data, dim, index, source)
        and data.numel() > 0
        and data.dim() <= MOST_STRIDED_AXES
        and 0 not in data.stride()
        and not is_alias_of(data, source)
        and not is_alias_of(data, index)
        and not torch.are_deterministic_algorithms_enabled()
    )


def index_copy_(site: str, data: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor | None:
    if index.dtype != torch.int64 or not _can_scatter(data, dim, index, source):
        return None
    scatter_rows(data, dim % data.dim(), index, source, site, wrap=False)
    return data


def index_put_(
    site: str, data: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor | None:
    """cache[:, :, positions] = new: the other way to write a static cache, so it too leaves bad entries out."""
    index, dim = indices[-1] if indices else None, len(indices) - 1
    if accumulate or index is None or any(other is not None for other in indices[:-1]):
        return None
    # Python's indexing strips the leading 1s from the values' shape.
    values = values[(None,) * (data.dim() - values.dim())] if values.dim() < data.dim() else values
    if not _can_scatter(data, dim, index, values):
        return None
    scatter_rows(data, dim, index, values, variant(site, overwrites=False), wrap=True)
    return data
