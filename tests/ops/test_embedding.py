import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import safeops
from support.tensors import HUGE, INDICES, REALS, assert_like_stock, caught, laid_out, layouts, seeds, survived, values


@given(
    seed=seeds,
    shape=st.lists(st.integers(0, 5), max_size=3),
    rows=st.integers(1, 40),
    width=st.sampled_from([0, 1, 3, 8, 20, 64, 130, 1032]),
    dtype=st.sampled_from(REALS),
    index_dtype=st.sampled_from(INDICES),
    table_layout=layouts,
    ids_layout=layouts,
    padding_idx=st.sampled_from([None, 0, -1]),
    scale=st.booleans(),
)
def test_values_and_gradients_equal_stock(
    device, seed, shape, rows, width, dtype, index_dtype, table_layout, ids_layout, padding_idx, scale
):
    torch.manual_seed(seed)
    ids = laid_out(torch.randint(rows, shape, dtype=index_dtype).to(device), ids_layout)
    options = {"padding_idx": padding_idx, "scale_grad_by_freq": scale}
    assert_like_stock(
        lambda table: safeops.embedding(ids, table, **options),
        lambda table: F.embedding(ids, table, **options),
        values((rows, width), dtype, device, table_layout),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [33, 1100, 3333])
def test_a_batch_of_mostly_one_id_sums_exactly_and_the_same_every_time(device, dtype, count):
    ids = torch.where(torch.rand(count) < 0.9, 5, torch.randint(9, (count,))).to(device)
    table = values((9, 16), dtype, device)
    assert_like_stock(lambda t: safeops.embedding(ids, t), lambda t: F.embedding(ids, t), table)
    table.requires_grad_()
    cotangent = values((count, 16), dtype, device)
    first, second = (torch.autograd.grad(safeops.embedding(ids, table), table, cotangent)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("bad", [10, -1, -100, *HUGE])
def test_a_bad_id_is_named_and_the_next_call_works(device, timing, bad):
    table = values((10, 8), torch.float32, device)
    ids = torch.tensor([[1, 2, 3], [4, bad, 9], [0, 0, 0], [bad, 1, 1]], device=device)
    before = ids.clone()
    error = caught(lambda: safeops.embedding(ids, table))
    assert (error.op, error.value, error.position, error.count) == ("embedding", bad, (1, 1), 2)
    assert (error.low, error.high, error.rows, error.shape) == (0, 10, [1, 3], (4, 3))
    assert torch.equal(ids, before)
    assert torch.equal(safeops.embedding(ids[0], table), table[1:4])


@given(seed=seeds, count=st.integers(1, 700), share=st.sampled_from([0.01, 0.5, 1.0]), layout=layouts)
def test_the_lowest_position_is_reported(device, seed, count, share, layout):
    torch.manual_seed(seed)
    bad = torch.rand(3, count) < share
    bad[-1, -1] = True
    ids = laid_out(torch.where(bad, torch.randint(7, 99, bad.shape), 3).to(device), layout)
    error = caught(lambda: safeops.embedding(ids, torch.zeros(7, 4, device=device)))
    first = tuple(bad.nonzero()[0].tolist())
    assert (error.position, error.value, error.count) == (first, ids[first].item(), bad.sum().item())
    assert error.rows == bad.any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_bad_id_reads_zeros_and_gets_no_gradient(device, sparse):
    table = values((4, 8), torch.float32, device).requires_grad_()

    def step():
        rows = safeops.embedding(torch.tensor([1, 4, -1, 1], device=device), table, sparse=sparse)
        rows.sum().backward()
        return rows

    rows, _ = survived(step)
    assert torch.equal(rows, torch.stack([table[1], 0 * table[0], 0 * table[0], table[1]]))
    assert table.grad.is_sparse == sparse
    assert table.grad.to_dense()[:, 0].tolist() == [0, 2, 0, 0]


def test_max_norm_renormalizes_as_stock_and_spares_the_rows_not_named(device):
    ours = values((6, 8), torch.float32, device)
    stock, ids = ours.clone(), torch.tensor([[2, 4], [4, 3]], device=device)
    options = {"max_norm": 1.5, "norm_type": 1.0}
    assert torch.equal(safeops.embedding(ids, ours, **options), F.embedding(ids, stock, **options))
    assert torch.equal(ours, stock)
    _, error = survived(lambda: safeops.embedding(torch.tensor([2, -1, 6], device=device), ours, **options))
    assert error.count == 2
    assert torch.equal(ours[[0, 1, 5]], stock[[0, 1, 5]])


def test_an_empty_table_raises_at_once_even_when_deferred(device, deferred):
    table = torch.zeros(0, 4, device=device)
    with pytest.raises(safeops.IndexOutOfRangeError, match="empty"):
        safeops.embedding(torch.tensor([0], device=device), table)
    assert safeops.embedding(torch.zeros(0, 2, dtype=torch.long, device=device), table).shape == (0, 2, 4)


def test_ids_are_checked_where_rows_have_no_width(device):
    assert (
        caught(lambda: safeops.embedding(torch.tensor([3], device=device), torch.zeros(3, 0, device=device))).value == 3
    )


def test_expanded_ids_and_many_axes(device):
    table = values((5, 4), torch.float32, device)
    expanded = torch.tensor([[0, 4, 2]], device=device).expand(3, 3)
    deep = laid_out(torch.randint(5, (2,) * 10).to(device), "permuted")
    for ids in (expanded, deep):
        assert_like_stock(lambda t, ids=ids: safeops.embedding(ids, t), lambda t, ids=ids: F.embedding(ids, t), table)
    assert caught(lambda: safeops.embedding(expanded, table[:4])).count == 3


def test_second_derivatives(device):
    table, ids = values((5, 3), torch.float64, device).requires_grad_(), torch.tensor([[1, 1], [4, 0]], device=device)
    assert torch.autograd.gradcheck(lambda t: safeops.embedding(ids, t), table, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda t: safeops.embedding(ids, t, padding_idx=0), table, fast_mode=True)


def test_autocast_vmap_and_meta_tensors_behave_as_stock(device):
    table, ids = values((5, 4), torch.float32, device), torch.tensor([[1, 2], [4, 0]], device=device)
    with torch.autocast(table.device.type, torch.bfloat16):
        assert torch.equal(safeops.embedding(ids, table), F.embedding(ids, table))
    per_sample = torch.vmap(torch.func.grad(lambda t, i: safeops.embedding(i, t).square().sum()), (None, 0))
    stock = torch.vmap(torch.func.grad(lambda t, i: F.embedding(i, t).square().sum()), (None, 0))
    assert torch.equal(per_sample(table, ids), stock(table, ids))
    assert caught(lambda: per_sample(table, ids + 1)).value == 5
    assert safeops.embedding(ids.to("meta"), table.to("meta")).shape == (2, 2, 4)


@pytest.mark.heavy
def test_a_table_past_two_to_the_31_elements(device):
    table = torch.empty(2**21 + 8, 1024, dtype=torch.float16, device=device)  # Untouched pages cost nothing.
    ids = torch.tensor([2**21 + 7, 0, 2**21], dtype=torch.int32, device=device)
    table[ids] = rows = values((3, 1024), torch.float16, device)
    assert torch.equal(safeops.embedding(ids, table), rows)
    table.requires_grad_()
    assert torch.equal(torch.autograd.grad(safeops.embedding(ids, table), table, rows)[0][ids], rows)


@pytest.mark.parametrize(
    ("ids", "table", "options", "kind", "words"),
    [
        (torch.zeros(2), torch.zeros(3, 4), {}, TypeError, "int64 or int32, not torch.float32"),
        (torch.zeros(3, 4), torch.tensor([1]), {}, TypeError, "the ids come first"),
        ([1, 2], torch.zeros(3, 4), {}, TypeError, "must be a tensor, not list"),
        (torch.tensor([1]), torch.zeros(3, 4, 5), {}, ValueError, "must be 2-D"),
        (torch.tensor([1]), torch.zeros(3, 4, device="meta"), {}, ValueError, "same device"),
        (torch.tensor([1]), torch.zeros(3, 4).to_sparse(), {}, TypeError, "dense"),
        (torch.tensor([1]), torch.zeros(3, 4), {"padding_idx": 3}, ValueError, "padding_idx"),
    ],
)
def test_wrong_arguments_are_named(ids, table, options, kind, words):
    with pytest.raises(kind, match=words):
        safeops.embedding(ids, table, **options)


def test_symbolic_tracing_keeps_the_lookups_and_their_checks(device):
    def look_up(ids, table):
        return safeops.index_select(safeops.embedding(ids, table, padding_idx=0), 0, ids)

    traced = torch.fx.symbolic_trace(look_up)
    ids, table = torch.tensor([1, 0], device=device), torch.rand(4, 3, device=device)
    assert torch.equal(traced(ids, table), table[ids][ids])
    assert caught(lambda: traced(ids + 3, table)).op == "embedding"
    assert caught(lambda: traced(ids + 1, table)).op == "index_select"
