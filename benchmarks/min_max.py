"""The check that people write by hand: read an index's least and greatest value on the host, before each op.

It sits in the dispatcher as the guards do, so it too finds inline indexing and costs other ops nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def _within(values: Tensor, low: float, high: float) -> None:
    if values.numel() and not (values.min().item() >= low and values.max().item() < high):
        raise IndexError(f"a value is not from {low} to below {high}")


def _along_dim(data: Tensor, dim: int, index: Tensor, *_: object) -> None:
    _within(index, 0, data.shape[dim])


def _advanced(data: Tensor, indices: Sequence[Tensor | None], *_: object) -> None:
    if all(index is None or index.dtype != torch.bool for index in indices):
        for size, index in zip(data.shape, indices, strict=False):
            if index is not None:
                _within(index, -size, size)


_ALONG_DIM = ("index_select", "gather", "scatter.src", "scatter.value", "scatter_add", "index_add_", "index_copy_")
_CHECKS: dict[str, Callable[..., None]] = {
    "embedding": lambda table, ids, *_: _within(ids, 0, len(table)),
    "nll_loss_forward": lambda scores, labels, *_: _within(labels, -100, scores.shape[-1]),
    "multinomial": lambda weights, *_: _within(weights, 0, float("inf")),
    "index.Tensor": _advanced,
    "index_put_": _advanced,
    **dict.fromkeys(_ALONG_DIM, _along_dim),
}


def _kernel(op: Any, check: Callable[..., None], running: list[object]) -> Callable[..., Any]:
    def checked(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not running:  # embedding calls index_select, and nobody would check both.
            check(*args)
        running.append(op)
        try:
            return op.redispatch(keys & _BELOW, *args, **kwargs)
        finally:
            running.pop()

    return checked


@contextmanager
def min_max_checks() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    running: list[object] = []
    try:
        for name, check in _CHECKS.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(op, _kernel(op, check, running), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()
