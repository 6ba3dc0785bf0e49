"""Operands for the op tests, and the two ways to compare an op with stock."""

import pytest
import torch
from hypothesis import strategies as st

import safeops

REALS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
INDICES = [torch.int64, torch.int32]
HUGE = [2**31, 2**32 + 1, 2**63 - 1, -(2**63), -(2**32)]  # Each looks valid, or nearly, in 32 bits.

seeds = st.integers(0, 2**16)
layouts = st.sampled_from(["plain", "offset", "strided", "permuted"])


def laid_out(tensor, layout):
    """The same values in memory that is misaligned, has gaps, or runs the other way."""
    if layout == "offset":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    if layout == "strided":
        return torch.stack([tensor, tensor], -1)[..., 0]
    if layout == "permuted":
        backwards = list(reversed(range(tensor.dim())))
        return tensor.permute(backwards).contiguous().permute(backwards)
    return tensor


def values(shape, dtype, device, layout="plain"):
    return laid_out((torch.randn(shape) * 4).to(dtype).to(device), layout)


def gradients(function, *inputs, wide=False):
    """The result and the gradients for a fixed cotangent. `wide` computes in float64, as an oracle for sums."""
    leaves = [(one.double() if wide else one).detach().requires_grad_() for one in inputs]
    result = function(*leaves)
    cotangent = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(inputs[0].dtype)
    grads = torch.autograd.grad(result, leaves, cotangent.to(result.device, result.dtype))
    return [result.detach().to(inputs[0].dtype), *(g.to(one.dtype) for g, one in zip(grads, inputs, strict=True))]


def assert_like_stock(ours, stock, *inputs, copies=True):
    """A copy is bit for bit; a sum is within one rounding of the exact one, plus float32's error over its terms."""
    got, wanted = gradients(ours, *inputs), gradients(stock, *inputs, wide=True)
    if copies:
        assert torch.equal(got[0], wanted[0])
    for mine, exact in zip(got, wanted, strict=True):
        rounding = max(torch.finfo(one.dtype).eps for one in inputs)
        slack = 1e-11 if rounding < 1e-10 else 2e-4
        torch.testing.assert_close(mine, exact, rtol=2 * rounding, atol=slack)


def caught(function, kind=None):
    """The error from a call, in whichever timing is in force."""
    with pytest.raises(kind or safeops.IndexOutOfRangeError) as raised, safeops.scope():
        function()
    return raised.value


def survived(function):
    """What a faulty call returns when its fault is deferred, and the fault."""
    with safeops.configure(timing="deferred"):
        result = function()
        with pytest.raises(safeops.SafeOpsError) as raised:
            safeops.check()
    return result, raised.value
