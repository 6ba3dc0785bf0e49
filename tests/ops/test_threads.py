"""The CPU backend on several threads, with sizes at which it uses them."""

import pytest
import torch
import torch.nn.functional as F

import safeops
from support.tensors import assert_like_stock, caught, values

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def _three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("width", [1, 16, 1100])
def test_lookups_equal_stock(width):
    count = 400_000 // width + 77
    ids = torch.randint(5000, (count,)) * (torch.rand(count) < 0.99)
    table = values((5000, width), torch.float64, "cpu")
    assert_like_stock(lambda t: safeops.embedding(ids, t, 7), lambda t: F.embedding(ids, t, 7), table)
    assert_like_stock(lambda t: safeops.index_select(t.T, 1, ids), lambda t: t.T.index_select(1, ids), table)


def test_experts_equal_the_reference():
    ids, hidden = torch.randint(8, (500, 4)), values((500, 300), torch.float64, "cpu")
    assert_like_stock(
        lambda hidden, weights: safeops.moe_combine(*safeops.moe_gather(hidden, ids, 8), weights),
        lambda hidden, weights: hidden * weights.sum(1, keepdim=True),
        hidden,
        values((500, 4), torch.float64, "cpu"),
        copies=False,
    )


def test_threads_that_all_meet_a_fault_make_one_record():
    ids = torch.arange(90_000) % 1000
    for call in (lambda: safeops.embedding(ids, torch.ones(999, 16)), lambda: safeops.checked_index(ids, 999)):
        error = caught(call)
        assert (error.position, error.count) == ((999,), 90)
