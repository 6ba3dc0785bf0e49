"""Puts the guards into torch's dispatcher, where they see every thread and other ops pay nothing.

They sit at BackendSelect: below autograd, autocast, vmap and tensor subclasses, and just above the stock kernel.
"""

import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from safeops.faults.errors import IndexOutOfRangeError
from safeops.faults.sites import QUIET, variant
from safeops.faults.untraced import untraced
from safeops.patch import checks, own_kernels
from safeops.patch.checks import Arguments, Check
from safeops.patch.compiling.refined import check_for
from safeops.patch.compiling.state import STAND_INS, is_for_export
from safeops.patch.coverage import CUDA_KERNELS
from safeops.patch.labels import in_the_users_shape
from safeops.patch.own_kernels import index_put_
from safeops.patch.refusals import has_wrong_shapes, writes_over_its_index
from safeops.patch.table import GUARDS, Guard

_BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)


class _Nesting(threading.local):
    inside = False  # What a guarded op calls in turn is given safe operands already.


_nesting = _Nesting()
_routes: dict[int, tuple[DispatchKeySet, bool]] = {}


def _route(keys: DispatchKeySet) -> tuple[DispatchKeySet, bool]:
    """Where stock's kernel is, and whether it is a dense one that we have a guard kernel beside."""
    below = keys & _BELOW
    backend = below.highestPriorityTypeId()
    checked = backend == DispatchKey.CPU or (backend == DispatchKey.CUDA and _has_cuda_kernels())
    _routes[keys.raw_repr()] = below, checked
    return below, checked


def _has_cuda_kernels() -> bool:
    if CUDA_KERNELS:
        return True
    why = "it has no kernels for AMD GPUs" if torch.version.hip else "it was built without nvcc; run `safeops doctor`"
    # Failing a healthy job would be worse than leaving it as it was.
    warnings.warn(f"safeops does NOT check tensors on the GPU: {why}", RuntimeWarning, stacklevel=1)
    return False


def _kernel(op: OpOverload, site: str, check: Check, own: Callable[..., Any] | None) -> Callable[..., Any]:
    own_site = variant(site, overwrites=False)
    redispatch, writes = op._handle.redispatch_boxed, op._schema.is_mutable

    def guarded(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        below, checked = _routes.get(keys.raw_repr()) or _route(keys)
        if not checked or _nesting.inside:
            return redispatch(below, *args, **kwargs)
        _nesting.inside = True
        try:
            if own is not None and (result := own(own_site, *args)) is not None:
                return result
            safe = check(site, *args, **kwargs)
            if writes and writes_over_its_index(args, safe, kwargs):
                safe = args
            return redispatch(below, *safe, **kwargs)
        except IndexOutOfRangeError as error:
            if error.high and has_wrong_shapes(op, args, kwargs):
                # Stock looks at its arguments before their values, so its own complaint comes first.
                redispatch(below, *check(QUIET, *args, **kwargs), **kwargs)
            raise
        finally:
            _nesting.inside = False

    return untraced(guarded)


def _takes_our_ops(args: Arguments) -> bool:
    """A subclass such as DTensor has rules for stock's ops only. What it calls on its inner tensors is guarded."""
    return not any(
        one.is_nested or (torch._C._dispatch_keys(one).has(DispatchKey.Python) and not isinstance(one, STAND_INS))
        for one in args
        if isinstance(one, torch.Tensor)
    )


def _composite_kernel(op: OpOverload, site: str, check: Check) -> Callable[..., Any]:
    """A composite op comes apart at autograd's key, and its parts would report under their own names."""

    def guarded(*args: Any) -> Any:
        outer, first = _nesting.inside, args[0]
        checked = first.is_cpu or (first.is_cuda and _has_cuda_kernels())
        if checked and not outer and _takes_our_ops(args) and not is_for_export(first):
            args = check(site, *args)
        _nesting.inside = outer or type(first) is torch.Tensor
        try:
            return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args)
        finally:
            _nesting.inside = outer

    return untraced(guarded)


def _quiet_under_a_lookup(check: Check) -> Check:
    """max_norm renormalizes first, and the lookup that follows makes the report."""

    def renorm(site: str, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_back
        return check(
            QUIET if caller and caller.f_code.co_name == "_no_grad_embedding_renorm_" else site, *args, **kwargs
        )

    return renorm


def _dropping_when_deterministic(op: OpOverload, check: Check) -> Check:
    """Our scatter stands aside in deterministic mode, where a static cache must keep its valid slots all the same."""
    dropping = check_for(op, check)

    def put(*args: Any, **kwargs: Any) -> Arguments:
        return (dropping if torch.are_deterministic_algorithms_enabled() else check)(*args, **kwargs)

    return put


# Checks that can say more when they run eagerly, with Python's stack at hand.
_IN_EAGER: dict[str, Callable[[Check], Check]] = {
    "aten::embedding_renorm_": _quiet_under_a_lookup,
    "aten::nll_loss_forward": in_the_users_shape,
    "aten::nll_loss2d_forward": in_the_users_shape,
}


def _register(library: torch.library.Library, guard: Guard, op: OpOverload) -> None:
    site, check = guard.site_for(op), guard.check
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
        for key in ("AutogradCPU", "AutogradCUDA", "BackendSelect"):
            library.impl(op, _composite_kernel(op, site, check), key)
        return
    if check is checks.along_dim:
        check = own_kernels.along_dim
    if refine := _IN_EAGER.get(op._schema.name):
        check = refine(check)
    own = guard.own.get(op._schema.name.removeprefix("aten::")) if op._overloadname in ("default", "Tensor") else None
    if own is index_put_:
        check = _dropping_when_deterministic(op, check)
    library.impl(op, _kernel(op, site, check, own), "BackendSelect", with_keyset=True)


def install(undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    for guard in GUARDS:
        for op in guard.overloads():
            _register(library, guard, op)
