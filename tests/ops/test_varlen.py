import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import safeops
from support.tensors import HUGE, INDICES, REALS, assert_like_stock, caught, laid_out, layouts, seeds, survived, values


def offsets_of(lengths, dtype=torch.int32):
    return F.pad(lengths.cumsum(0), (1, 0)).to(dtype)


def padded(rows, indices, batch, length):
    return rows.new_zeros(batch * length, *rows.shape[1:]).index_copy(0, indices, rows).unflatten(0, (batch, length))


@given(
    seed=seeds,
    batch=st.integers(1, 5),
    length=st.sampled_from([0, 1, 7, 33, 300]),
    trailing=st.sampled_from([(), (3,), (2, 8)]),
    density=st.sampled_from([0.0, 0.4, 1.0]),
    mask_dtype=st.sampled_from([torch.bool, torch.int64, torch.int32, torch.uint8, torch.float32]),
    dtype=st.sampled_from(REALS),
    layout=layouts,
    with_unused=st.booleans(),
)
def test_unpad_and_pad_equal_the_reference(
    device, seed, batch, length, trailing, density, mask_dtype, dtype, layout, with_unused
):
    torch.manual_seed(seed)
    used = (torch.rand(batch, length) < density).to(device)
    unused = (torch.rand(batch, length) < 0.2).to(device) & ~used & with_unused
    masks = [laid_out(mask.to(mask_dtype), layout) for mask in ((used, unused) if with_unused else (used,))]
    kept, states = used | unused, values((batch, length, *trailing), dtype, device, layout)

    rows, indices, cu_seqlens, longest, seqused = safeops.unpad_input(states, *masks)
    torch.testing.assert_close(indices, kept.flatten().nonzero().flatten())
    torch.testing.assert_close(cu_seqlens, offsets_of(kept.sum(1)))
    torch.testing.assert_close(seqused, used.sum(1, dtype=torch.int32))
    assert type(longest) is int
    assert longest == kept.sum(1).max()
    assert_like_stock(lambda s: safeops.unpad_input(s, *masks)[0], lambda s: s[kept], states)
    for given_indices in (indices, indices.int()):  # As unpad made them, and as anybody else might.
        assert_like_stock(
            lambda r, at=given_indices: safeops.pad_input(r, at, batch, length),
            lambda r: padded(r, indices, batch, length),
            rows,
        )


@pytest.mark.parametrize(("batch", "length"), [(2, 5000), (1100, 2), (0, 4)])
def test_very_long_rows_very_many_rows_and_none(device, batch, length):
    mask = (torch.rand(batch, length) < 0.7).to(device)
    states = values((batch, length), torch.float32, device)
    rows, _, cu_seqlens, longest, _ = safeops.unpad_input(states, mask)
    assert torch.equal(rows, states[mask])
    assert torch.equal(cu_seqlens, offsets_of(mask.sum(1)))
    assert longest == max(mask.sum(1).tolist(), default=0)


def test_indices_changed_after_unpad_are_checked_again(device, timing):
    states = values((2, 3, 4), torch.float32, device)
    rows, indices, *_ = safeops.unpad_input(states, torch.ones(2, 3, device=device))
    assert caught(lambda: safeops.pad_input(rows, indices, 2, 2)).value == 4
    assert caught(lambda: safeops.index_first_axis(rows[:5], indices)).value == 5
    indices[1] = 77
    assert caught(lambda: safeops.pad_input(rows, indices, 2, 3)).value == 77


@pytest.mark.parametrize("bad", [6, -1, *HUGE])
def test_pad_leaves_out_a_bad_row(device, bad):
    rows = values((3, 4), torch.float32, device).requires_grad_()
    result, error = survived(lambda: safeops.pad_input(rows, torch.tensor([5, bad, 0], device=device), 2, 3))
    assert (error.op, error.value, error.position, error.high) == ("pad_input", bad, (1,), 6)
    assert torch.equal(result, padded(rows[[0, 2]], torch.tensor([5, 0], device=device), 2, 3))
    result.sum().backward()
    assert rows.grad[:, 0].tolist() == [1, 0, 1]


def test_a_mask_made_for_another_length_is_refused(device, timing):
    states = values((2, 4, 3), torch.float32, device)
    longer = caught(lambda: safeops.unpad_input(states, torch.ones(2, 6, device=device)))
    assert (longer.value, longer.high) == (8, 8)
    shorter = caught(lambda: safeops.unpad_input(states, torch.ones(2, 3, device=device)), safeops.InvalidValueError)
    assert "another length" in shorter.cause


def test_second_derivatives_of_unpad_and_pad(device):
    mask = torch.tensor([[0, 1, 1], [1, 0, 1]], device=device)

    def round_trip(states):
        rows, indices, *_ = safeops.unpad_input(states, mask)
        return safeops.pad_input(rows.square(), indices, 2, 3)

    states = values((2, 3, 2), torch.float64, device).requires_grad_()
    assert torch.autograd.gradgradcheck(round_trip, states, fast_mode=True)


@given(
    seed=seeds,
    lengths=st.lists(st.sampled_from([0, 1, 2, 5, 1000]), min_size=1, max_size=6),
    count=st.sampled_from([0, 1, 4]),
    dtype=st.sampled_from(REALS),
    index_dtype=st.sampled_from(INDICES),
    layout=layouts,
)
def test_whole_sequences_are_selected(device, seed, lengths, count, dtype, index_dtype, layout):
    torch.manual_seed(seed)
    index = torch.randint(len(lengths), (count,), dtype=index_dtype).to(device)
    sizes = torch.tensor(lengths, device=device)
    cu_seqlens = laid_out(offsets_of(sizes, index_dtype), layout)
    packed = values((sum(lengths), 4), dtype, device, layout)
    assert_like_stock(
        lambda rows: safeops.varlen_index_select(rows, cu_seqlens, index)[0],
        lambda rows: torch.cat([rows[:0], *(rows.split(lengths)[i] for i in index.tolist())]),
        packed,
    )
    chosen = safeops.varlen_index_select(packed, cu_seqlens, index)[1]
    torch.testing.assert_close(chosen, offsets_of(sizes[index], index_dtype))


def test_more_sequences_than_a_block_has_threads(device):
    index = torch.randperm(700).to(device)
    rows, cu_seqlens = safeops.varlen_index_select(index.new_tensor(range(700)), index.new_tensor(range(701)), index)
    assert torch.equal(rows, index)
    assert cu_seqlens.tolist() == list(range(701))


@pytest.mark.parametrize(
    ("cu_seqlens", "index", "value", "position"),
    [
        ([0, 2, 6], [1, 2], 2, (1,)),
        ([0, 2, 6], [-1], -1, (0,)),
        ([0, 2, 7], [0], 7, (2,)),
        ([0, 4, 3, 6], [1], 3, (2,)),
        ([2, 4], [0], 2, (0,)),
        ([0, 2**40, 6], [0, 1], 2**40, (1,)),
    ],
)
def test_a_bad_sequence_or_offset_is_named(device, timing, cu_seqlens, index, value, position):
    packed = torch.arange(6, device=device)
    error = caught(lambda: safeops.varlen_index_select(packed, packed.new_tensor(cu_seqlens), packed.new_tensor(index)))
    assert (error.op, error.value, error.position) == ("varlen_index_select", value, position)


def test_wrong_arguments_are_named():
    states, ids = torch.zeros(2, 3, 4), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="attention_mask must be 2-D"):
        safeops.unpad_input(states, torch.ones(2, 1, 3, 3))
    with pytest.raises(ValueError, match="one shape"):
        safeops.unpad_input(states, torch.ones(2, 3), torch.ones(2, 2))
    with pytest.raises(ValueError, match="2 indices for 3 rows"):
        safeops.pad_input(states[0], ids, 2, 3)
    with pytest.raises(ValueError, match="seqlen must be at least 0"):
        safeops.pad_input(states, ids, 2, -3)
    with pytest.raises(ValueError, match="cu_seqlens is empty"):
        safeops.varlen_index_select(states, ids[:0], ids)


def test_reading_a_size_is_no_gate(device):
    packed = torch.arange(5, device=device)

    def select_then_unpad():
        rows, _ = safeops.varlen_index_select(packed, packed.new_tensor([0, 2, 5]), packed.new_tensor([1, 2]))
        return safeops.unpad_input(rows[None], rows[None] > 2)[0]

    rows, error = survived(select_then_unpad)
    assert (rows.tolist(), error.value) == ([3, 4], 2)


def test_a_mask_for_fewer_sequences_is_refused(device):
    with pytest.raises(safeops.InvalidValueError, match="for 3 sequences"):
        safeops.unpad_input(torch.ones(3, 4, device=device), torch.ones(2, 4, device=device))
