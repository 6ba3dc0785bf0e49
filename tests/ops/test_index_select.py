import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import safeops
from support.tensors import HUGE, INDICES, REALS, assert_like_stock, caught, laid_out, layouts, seeds, survived, values

shapes = st.lists(st.sampled_from([1, 2, 3, 8, 17]), min_size=1, max_size=4)


@given(
    seed=seeds,
    shape=shapes,
    axis=st.integers(-4, 3),
    count=st.integers(0, 40),
    dtype=st.sampled_from(REALS),
    index_dtype=st.sampled_from(INDICES),
    layout=layouts,
    index_layout=layouts,
)
def test_values_and_gradients_equal_stock(device, seed, shape, axis, count, dtype, index_dtype, layout, index_layout):
    torch.manual_seed(seed)
    dim = axis % len(shape) - (len(shape) if axis < 0 else 0)
    index = laid_out(torch.randint(shape[dim], (count,), dtype=index_dtype).to(device), index_layout)
    assert_like_stock(
        lambda data: safeops.index_select(data, dim, index),
        lambda data: data.index_select(dim, index),
        values(shape, dtype, device, layout),
    )


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.int64, torch.complex64, torch.complex128, torch.float8_e4m3fn]
)
@pytest.mark.parametrize("dim", [0, 1])
def test_any_dtype_is_copied(device, dtype, dim):
    data, index = torch.randint(9, (5, 7)).to(dtype).to(device), torch.tensor([4, 0, 4], device=device)
    wanted = data.index_select(dim, index)
    assert torch.equal(safeops.index_select(data, dim, index).view(torch.uint8), wanted.view(torch.uint8))


def test_complex_gradients_and_lazy_conjugates(device):
    data, index = torch.randn(3, 4, dtype=torch.complex128).to(device), torch.tensor([2, 2, 0], device=device)
    for view in (data.conj(), data.conj().imag):
        assert torch.equal(safeops.index_select(view, 1, index), view.index_select(1, index))
    select = lambda data: safeops.index_select(data, 1, index)  # noqa: E731
    assert torch.autograd.gradcheck(select, data.requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(select, data, fast_mode=True)


def test_scalars_empties_and_expanded_inputs(device):
    zero = torch.tensor(0, device=device)
    for data, dim, index in [
        (torch.tensor(2.5, device=device), 0, zero),
        (torch.arange(3.0, device=device), -1, zero),
        (torch.ones(3, 0, device=device), 0, zero[None]),
        (torch.arange(3.0, device=device).expand(4, 2, 3), 1, zero.expand(5)),
        (values((2,) * 10, torch.float32, device, "permuted"), 4, zero.expand(3)),
    ]:
        assert_like_stock(
            lambda data, at=(dim, index): safeops.index_select(data, *at),
            lambda data, at=(dim, index): data.index_select(*at),
            data,
        )


@pytest.mark.parametrize("bad", [5, -1, *HUGE])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_bad_index_reads_zeros_and_counts_once(device, bad, dim):
    data = values((5, 5, 5), torch.float32, device)
    result, error = survived(lambda: safeops.index_select(data, dim, torch.tensor([4, bad, 0], device=device)))
    assert (error.op, error.value, error.position, error.count, error.high) == ("index_select", bad, (1,), 1, 5)
    wanted = torch.stack([data.select(dim, 4), torch.zeros_like(data[0]), data.select(dim, 0)], dim)
    assert torch.equal(result, wanted)


def test_index_first_axis_keeps_the_trailing_axes(device, timing):
    data, indices = values((6, 2, 4), torch.bfloat16, device), torch.tensor([5, 5, 1], device=device)
    assert_like_stock(lambda d: safeops.index_first_axis(d, indices), lambda d: d[indices], data)
    assert caught(lambda: safeops.index_first_axis(data[:5], indices)).op == "index_first_axis"


@pytest.mark.parametrize(
    ("dim", "index", "kind", "words"),
    [
        (2, torch.tensor([0]), IndexError, "dim must be from -2 to 1"),
        (0.5, torch.tensor([0]), TypeError, "dim must be an integer"),
        (0, torch.tensor([[0]]), ValueError, "must be 1-D"),
        (0, torch.tensor([True]), TypeError, "not torch.bool"),
    ],
)
def test_wrong_arguments_are_named(dim, index, kind, words):
    with pytest.raises(kind, match=words):
        safeops.index_select(torch.zeros(2, 3), dim, index)
