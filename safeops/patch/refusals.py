"""Calls that stock refuses on the host. A guard must not put its own error, or a silent success, in the way."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import DispatchKeySet
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from safeops.faults.errors import SafeOpsError
from safeops.faults.launching import can_raise
from safeops.faults.owners import current
from safeops.faults.records import site_of
from safeops.faults.sites import QUIET
from safeops.ops.arguments import INDEX_DTYPES
from safeops.patch.checks import Arguments, Check

_is_alias_of: Callable[[Tensor, Tensor], bool] = vars(torch._C)["_is_alias_of"]


def rehearse(
    op: OpOverload, check: Check, since: int, keys: DispatchKeySet, args: Arguments, kwargs: dict[str, Any]
) -> None:
    """If the launches after `since` found a fault, let stock object to the call first: it looks at values last."""
    records = [record for _, record in current().records_after(since)]
    # With no valid index there is no safe operand to try the call on.
    if not records or any(one["high"] <= one["low"] and site_of(one).operand == "index" for one in records):
        return
    try:
        args, kwargs = _harmless(op, args, kwargs)
        safe = check(QUIET, *args, **kwargs)
    except (RuntimeError, MemoryError):  # Without a verdict from stock, the fault stands.
        return
    overlaps = op._schema.is_mutable and writes_over_its_index(args, safe, kwargs)
    try:
        op._handle.redispatch_boxed(keys, *(args if overlaps else safe), **kwargs)
    except Exception as error:
        if _is_about_arguments(error):
            raise


def _harmless(op: OpOverload, args: Arguments, kwargs: dict[str, Any]) -> tuple[Arguments, dict[str, Any]]:
    """The same call, with stand-ins for the memory and the generator that it would change."""
    declared = op._schema.arguments
    named = {argument.name: value for argument, value in zip(declared, args, strict=False)} | kwargs
    for argument in declared:
        if argument.name == "generator":
            named["generator"] = torch.Generator(args[0].device)
        elif argument.alias_info is not None and argument.alias_info.is_write:
            named = _moved(named, named[argument.name])
    values = list(named.items())
    return tuple(value for _, value in values[: len(args)]), dict(values[len(args) :])


def _moved(named: dict[str, Any], written: Tensor) -> dict[str, Any]:
    """All that shares the written tensor's memory moves with it, since stock refuses some overlaps."""
    old = written.untyped_storage()
    is_read = sum(isinstance(one, Tensor) and _is_alias_of(one, written) for one in tree_leaves(named)) > 1
    new = old.clone() if is_read else torch.UntypedStorage(old.nbytes(), device=old.device)

    def move(one: Tensor) -> Tensor:
        if not _is_alias_of(one, written):
            return one
        return one.new_empty(0).set_(new, one.storage_offset(), one.shape, one.stride())

    return cast(dict[str, Any], tree_map_only(Tensor, move, named))


def withdraw(error: Exception, since: int) -> None:
    """A refused call never read its values, so they are no fault. Code that probes an op often passes torch.empty()."""
    if _is_about_arguments(error) and can_raise():
        for ledger, _ in current().records_after(since):
            ledger.take()


def _is_about_arguments(error: Exception) -> bool:
    if isinstance(error, (SafeOpsError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError)):
        return False
    return "can't allocate memory" not in str(error)  # The CPU's allocator has no error type of its own.


def writes_over_its_index(args: Arguments, safe: Arguments, kwargs: dict[str, Any]) -> bool:
    """Stock refuses that, but could not see it in a safe copy."""
    written = cast(Tensor, kwargs.get("out", args[0]))
    if written.dtype not in INDEX_DTYPES or not written.is_contiguous():
        return False
    replaced = (old for old, new in zip(args[1:], safe[1:], strict=False) if old is not new and isinstance(old, Tensor))
    return any(index.is_contiguous() and _is_alias_of(written, index) and _meet(written, index) for index in replaced)


def _meet(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() < second.data_ptr() + second.nbytes and second.data_ptr() < first.data_ptr() + first.nbytes
