import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import safeops
from support.tensors import (
    HUGE,
    INDICES,
    REALS,
    assert_like_stock,
    caught,
    gradients,
    laid_out,
    layouts,
    seeds,
    survived,
    values,
)


def layer(ids, experts, **options):
    """A stand-in for experts that scales each row by a power of two, which rounds nothing."""

    def ours(hidden, weights):
        rows, routing = safeops.moe_gather(hidden, ids, experts, **options)
        owner = torch.bucketize(torch.arange(len(rows), device=ids.device), routing.offsets.long(), right=True)
        return safeops.moe_combine(rows * (2.0 ** (owner % 3)).to(rows.dtype)[:, None], routing, weights)

    def reference(hidden, weights):
        scale = torch.where((ids >= 0) & (ids < experts), 2.0 ** (ids % 3), 0)
        return (weights * scale).sum(1, keepdim=True) * hidden

    return ours, reference


@given(
    seed=seeds,
    tokens=st.sampled_from([0, 1, 5, 70, 700]),
    top_k=st.sampled_from([1, 2, 8, 16]),
    experts=st.sampled_from([1, 4, 60, 300, 1024]),
    one_expert=st.booleans(),
    dtype=st.sampled_from(INDICES),
    layout=layouts,
)
def test_rows_are_sorted_by_expert_and_stable(device, seed, tokens, top_k, experts, one_expert, dtype, layout):
    torch.manual_seed(seed)
    ids = torch.randint(experts - 1 if one_expert else 0, experts, (tokens, top_k), dtype=dtype).to(device)
    hidden = values((tokens, 2), torch.float32, device, layout)
    rows, routing = safeops.moe_gather(hidden, laid_out(ids, layout), experts)
    counts = torch.bincount(ids.flatten(), minlength=experts).int()
    assert torch.equal(rows, hidden[ids.flatten().argsort(stable=True) // top_k])
    torch.testing.assert_close(routing.counts, counts)
    torch.testing.assert_close(routing.offsets, counts.cumsum(0).int())


@given(
    seed=seeds,
    tokens=st.sampled_from([0, 1, 9]),
    top_k=st.sampled_from([1, 2, 5, 16]),
    width=st.sampled_from([1, 7, 64, 1032]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    layout=layouts,
    ignore=st.sampled_from([None, -1, 6]),
)
def test_outputs_and_gradients_equal_the_reference(device, seed, tokens, top_k, width, dtype, layout, ignore):
    torch.manual_seed(seed)
    ids = torch.randint(6, (tokens, top_k)).to(device)
    ids = ids if ignore is None else ids.masked_fill(ids == 2, ignore)
    hidden, weights = values((tokens, width), dtype, device, layout), values(ids.shape, dtype, device, layout)
    assert_like_stock(*layer(ids, 6, ignore=ignore), hidden / 4, weights / 4, copies=False)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [5, 64])
def test_combine_rounds_only_once(device, dtype, weight_dtype, width):
    ids = torch.randint(4, (6, 8)).to(device)
    _, routing = safeops.moe_gather(torch.zeros(6, 1, device=device), ids, 4)
    places = ids.flatten().argsort(stable=True).argsort().view(6, 8)
    rows, weights = values((48, width), dtype, device), values((6, 8), weight_dtype, device)
    assert_like_stock(
        lambda rows, weights: safeops.moe_combine(rows, routing, weights),
        lambda rows, weights: (rows[places] * weights[..., None]).sum(1),
        rows,
        weights,
        copies=False,
    )


@pytest.mark.parametrize("bad", [4, 9, -1, *HUGE])
def test_a_bad_expert_adds_nothing_to_the_output_or_any_gradient(device, bad):
    ids = torch.tensor([[0, 3], [2, bad], [bad, bad]], device=device)
    hidden, weights = values((3, 8), torch.float32, device), values((3, 2), torch.float32, device)
    ours, reference = layer(ids, 4)
    got, error = survived(lambda: gradients(ours, hidden, weights))
    torch.testing.assert_close(got, gradients(reference, hidden, weights))
    assert (error.op, error.value, error.position, error.count, error.high) == ("moe_gather", bad, (1, 1), 3, 4)


def test_rows_past_the_last_offset_are_never_read(device):
    ids = torch.tensor([[1, 4], [-1, 0]], device=device)
    rows, routing = safeops.moe_gather(torch.ones(2, 8, device=device), ids, 4, ignore=(4, -1))
    assert routing.offsets.tolist() == [1, 2, 2, 2]
    assert rows[:, 0].tolist() == [1, 1, 0, 0]
    rows[2:] = torch.nan
    assert safeops.moe_combine(rows, routing, torch.ones(2, 2, device=device)).eq(1).all()


def test_a_sentinel_is_valid_only_when_declared(device, timing):
    hidden, ids = torch.ones(1, 4, device=device), torch.tensor([[4, -1]], device=device)
    assert caught(lambda: safeops.moe_gather(hidden, ids, 4, ignore=4)).value == -1


def test_offsets_are_what_grouped_mm_takes(device):
    ids = torch.randint(4, (16, 2)).to(device)
    hidden, matrices = values((16, 16), torch.bfloat16, device), values((4, 16, 16), torch.bfloat16, device)
    rows, routing = safeops.moe_gather(hidden, ids, 4)
    wanted = torch.cat(
        [part @ matrix for part, matrix in zip(rows.split(routing.counts.tolist()), matrices, strict=True)]
    )
    torch.testing.assert_close(torch._grouped_mm(rows, matrices, routing.offsets), wanted)


def test_second_derivatives(device):
    ours, _ = layer(torch.tensor([[0, 2], [-1, 2]], device=device), 3, ignore=-1)
    inputs = [values(shape, torch.float64, device).requires_grad_() for shape in ((2, 3), (2, 2))]
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


@pytest.mark.heavy
def test_the_largest_promised_batch(device):
    ids = torch.randint(1024, (131072, 16)).to(device)
    hidden = torch.arange(131072.0, device=device)[:, None]
    rows, routing = safeops.moe_gather(hidden, ids, 1024)
    assert torch.equal(rows[:, 0].long(), ids.flatten().argsort(stable=True) // 16)
    assert torch.equal(safeops.moe_combine(rows, routing, torch.ones_like(ids).float()), hidden * 16)


def test_wrong_arguments_are_named():
    hidden, ids, weights = torch.ones(3, 4), torch.zeros(3, 2, dtype=torch.long), torch.ones(3, 2)
    rows, routing = safeops.moe_gather(hidden, ids, 5)
    with pytest.raises(TypeError, match="each other's place"):
        safeops.moe_gather(hidden, weights, 5)
    with pytest.raises(TypeError, match="each other's place"):
        safeops.moe_combine(rows, routing, ids)
    with pytest.raises(ValueError, match="a column for each expert"):
        safeops.moe_combine(rows, routing, torch.ones(3, 5))
    with pytest.raises(ValueError, match="at most 1024 experts"):
        safeops.moe_gather(hidden, ids, 1025)
    with pytest.raises(ValueError, match="3 tokens and expert_indices 2"):
        safeops.moe_gather(hidden, ids[:2], 5)
    with pytest.raises(ValueError, match="5 rows, but moe_gather returned 6"):
        safeops.moe_combine(rows[:5], routing, weights)


def test_an_expert_that_exists_can_be_ignored_too(device):
    ids = torch.tensor([[0, 1], [2, 0]], device=device)
    assert safeops.moe_gather(torch.ones(2, 4, device=device), ids, 3, ignore=0)[1].counts.tolist() == [0, 1, 1]
