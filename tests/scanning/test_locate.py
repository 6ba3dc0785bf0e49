import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops.scanning.locate import find_rows

BAD = 5000


@pytest.fixture(params=[list, Dataset.from_list])
def form(request):
    return request.param


def of_ids(*cells):
    return [{"text": "words", "input_ids": cell} for cell in cells]


@pytest.mark.parametrize(
    ("around", "expected"),
    [
        ([7, 8, BAD, 9], [1, 4]),
        ([0, 0, 0, 7, 8, BAD, 9, 0, 0], [1, 4]),
        ([-100, -100, BAD, 9, 3, -100], [2]),
        ([103, 6, BAD, 103, 3], [2]),
        ([6, BAD], [2]),
        ([1, 2, 3, 7, 8, BAD, 9, 5, 6], [1, 4]),
        ([BAD], [1, 2, 4]),
    ],
    ids=["whole", "padded", "ignored", "masked", "truncated", "packed", "alone"],
)
def test_best_matches_only(form, around, expected):
    data = form(of_ids([1, 2, 3], [7, 8, BAD, 9], [5, 6, BAD, 9, 3], None, [7, 8, BAD, 9], []))
    assert find_rows(data, around, around.index(BAD)) == expected


def test_id_among_other_neighbours_is_no_match(form):
    data = form(of_ids([*range(10), BAD, *range(10)]))
    assert find_rows(data, [77] * 10 + [BAD] + [77] * 10, 10) == []
    assert find_rows(data, [1, 2, 4000], 2) == []


def test_ignored_labels_do_not_outvote_real_ones(form):
    data = form([{"labels": [8, BAD] + [-100] * 20}, {"labels": [7, BAD]}])
    assert find_rows(data, [7, BAD] + [-100] * 20, 1) == [1]


def test_class_label_is_not_taken_for_a_token(form):
    data = form([{"id": 4, "input_ids": [0, 4, 9], "label": label} for label in (0, 1, 4, 2)])
    assert find_rows(data, [0, 4, 1, 2], 1) == [2]
    assert find_rows(data, [0, 4, 9], 1) == [0, 1, 2, 3]


def test_lowest_rows_up_to_the_limit_as_the_dataset_is_indexed():
    data = Dataset.from_list(of_ids(*([BAD if n % 3 else 1, 2] for n in range(50)))).shuffle(seed=0)
    assert find_rows(data, [BAD, 2], 0, limit=4) == [n for n in range(50) if BAD in data[n]["input_ids"]][:4]


def test_tuples_transforms_and_subsets():
    tensors = torch.utils.data.TensorDataset(torch.tensor([[1, 2], [3, BAD]]), torch.rand(2, 4), torch.tensor([9, 0]))
    assert find_rows(tensors, [3, BAD], 1) == [1]
    assert find_rows(torch.utils.data.Subset(tensors, [1, 0]), [0, 9], 1) == [1]
    made = Dataset.from_dict({"n": [1, BAD]}).with_transform(lambda rows: {"ids": [[3, n] for n in rows["n"]]})
    assert find_rows(made, [3, BAD], 1) == [1]


def test_stream_is_not_consumed():
    rows = iter(of_ids([BAD]))
    assert (
        find_rows(rows, [BAD], 0) == find_rows(Dataset.from_list(of_ids([BAD])).to_iterable_dataset(), [BAD], 0) == []
    )
    assert len(list(rows)) == 1


@settings(max_examples=40, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**16), row=st.integers(0, 19), masked=st.sampled_from([0, 0.15]))
def test_row_is_found_in_a_packed_and_masked_batch(seed, row, masked):
    random = np.random.default_rng(seed)
    cells = [random.integers(200, 1000, random.integers(12, 90)) for _ in range(20)]
    for cell in cells:
        cell[random.integers(len(cell))] = BAD
    before, after = random.integers(200, 1000, (2, 40))
    packed = np.concatenate([before, cells[row], after])
    packed[(random.random(len(packed)) < masked) & (packed != BAD)] = 103
    at = int(np.argmax(packed == BAD))
    assert find_rows(Dataset.from_dict({"chosen_ids": cells}), packed[at - 32 : at + 32].tolist(), 32) == [row]
