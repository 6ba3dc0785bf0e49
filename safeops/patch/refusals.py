"""Calls that stock refuses on the host. A guard must not put its own error, or a silent success, in the way."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from safeops.ops.arguments import INDEX_DTYPES
from safeops.patch.checks import Arguments

_is_alias_of: Callable[[Tensor, Tensor], bool] = vars(torch._C)["_is_alias_of"]


def has_wrong_shapes(op: OpOverload, args: Arguments, kwargs: dict[str, Any]) -> bool:
    """Asked only after a fault. An index for gather or scatter with the wrong shape is usually out of range too."""
    if op._schema.name.removeprefix("aten::").startswith(("gather", "scatter")):
        shapes, options = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        try:
            op(*shapes, **options)
        except (RuntimeError, IndexError):
            return True
    return False


def writes_over_its_index(args: Arguments, safe: Arguments, kwargs: dict[str, Any]) -> bool:
    """Stock refuses that, but could not see it in a safe copy."""
    written = cast(Tensor, kwargs.get("out", args[0]))
    if written.dtype not in INDEX_DTYPES or not written.is_contiguous():
        return False
    replaced = (old for old, new in zip(args[1:], safe[1:], strict=False) if old is not new and isinstance(old, Tensor))
    return any(index.is_contiguous() and _is_alias_of(written, index) and _meet(written, index) for index in replaced)


def _meet(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() < second.data_ptr() + second.nbytes and second.data_ptr() < first.data_ptr() + first.nbytes
