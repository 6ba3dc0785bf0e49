import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import safeops
from support.tensors import INDICES, caught, laid_out, layouts, survived


@given(
    entries=st.lists(st.integers(-8, 12), min_size=1, max_size=50),
    low=st.integers(-4, 3),
    size=st.integers(1, 8),
    ignore=st.sampled_from([None, -7, (-1, 11)]),
    dtype=st.sampled_from([*INDICES, torch.int16, torch.int8]),
    layout=layouts,
)
def test_checked_index_returns_a_safe_copy(device, entries, low, size, ignore, dtype, layout):
    allowed = {*range(low, low + size), *(ignore if isinstance(ignore, tuple) else [ignore])}
    index = laid_out(torch.tensor(entries, dtype=dtype, device=device), layout)
    bad = [place for place, entry in enumerate(entries) if entry not in allowed]

    def call():
        return safeops.checked_index(index, low + size, low=low, ignore=ignore)

    safe, error = survived(call) if bad else (call(), None)
    assert (safe.dtype, safe.is_contiguous(), index.tolist()) == (dtype, True, entries)
    assert safe.data_ptr() != index.data_ptr()
    assert all(
        new == old if old in allowed else new in allowed for new, old in zip(safe.tolist(), entries, strict=True)
    )
    if bad:
        assert (error.op, error.position, error.count) == ("checked_index", (bad[0],), len(bad))
        assert (error.low, error.high) == (low, low + size)


def test_a_bad_entry_becomes_the_ignored_value(device):
    safe, _ = survived(lambda: safeops.checked_index(torch.tensor([1, 99], device=device), 5, ignore=-100))
    assert safe.tolist() == [1, -100]


def test_an_empty_range_raises_at_once(device, deferred):
    with pytest.raises(safeops.IndexOutOfRangeError):
        safeops.checked_index(torch.tensor([0], device=device), 0)
    assert safeops.checked_index(torch.tensor([-1], device=device), 0, ignore=-1).tolist() == [-1]


@given(
    entries=st.lists(st.integers(-3, 25), min_size=1, max_size=600),
    in_order=st.booleans(),
    dtype=st.sampled_from(INDICES),
)
def test_checked_offsets_are_safe_whatever_they_held(device, entries, in_order, dtype):
    entries = sorted([0, *(min(abs(entry), 20) for entry in entries)]) if in_order else entries
    offsets = torch.tensor(entries, dtype=dtype, device=device)
    if entries[0] == 0 and entries == sorted(entries) and entries[-1] <= 20:
        assert torch.equal(safeops.checked_offsets(offsets, 20), offsets)
        return
    safe, error = survived(lambda: safeops.checked_offsets(offsets, 20))
    assert safe.tolist() == list(itertools.accumulate([0, *(min(entry, 20) for entry in entries[1:])], max))
    flaws = [entries[0] != 0, *(not max(a, 0) <= b <= 20 for a, b in itertools.pairwise(entries))]
    assert (error.op, error.position, error.count) == ("checked_offsets", (flaws.index(True),), sum(flaws))


def test_lengths_passed_as_offsets_are_recognised(device, timing):
    error = caught(lambda: safeops.checked_offsets(torch.tensor([3, 5, 2], device=device), 10))
    assert "cumsum" in error.fix


def test_wrong_arguments_are_named():
    index = torch.tensor([1])
    with pytest.raises(TypeError, match="index must be"):
        safeops.checked_index(index.float(), 3)
    with pytest.raises(ValueError, match="high must be at least 4"):
        safeops.checked_index(index, 3, low=4)
    with pytest.raises(ValueError, match="at most 4 values"):
        safeops.checked_index(index, 3, ignore=[5, 6, 7, 8, 9])
    with pytest.raises(ValueError, match="total must be at least 0"):
        safeops.checked_offsets(index, -1)
