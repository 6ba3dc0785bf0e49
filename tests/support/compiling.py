"""Eager mode is the oracle for a compiled graph's report."""

import torch

import safeops

BACKENDS = ["eager", "aot_eager", "inductor"]
REPORTED = ("op", "value", "position", "low", "high", "count", "rows", "shape", "module", "call_site", "cause", "fix")


def report_of(function, *args, **kwargs):
    """The one fault of this call and its backward, with a GPU's timing."""
    with safeops.configure(timing="deferred"):
        try:
            with safeops.scope():
                backward(function(*args, **kwargs))
        except safeops.SafeOpsError as error:
            safeops.check()
            # As text, since NaN equals nothing.
            return {"message": str(error), **{name: repr(getattr(error, name)) for name in REPORTED}}
    raise AssertionError(f"nothing was reported for {args}")


def backward(results):
    leaves = [leaf for leaf in torch.utils._pytree.tree_leaves(results) if getattr(leaf, "requires_grad", False)]
    if leaves:
        sum(leaf.sum() for leaf in leaves).backward()


def without_recompiles():
    return torch.compiler.set_stance("fail_on_recompile")
