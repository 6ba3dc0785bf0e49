"""torch.func, forward-mode AD and batched gradients, which run the ops in plain PyTorch."""

import pytest
import torch

import safeops
from support.tensors import caught, values


def functions(device):
    ids, mask = (
        torch.tensor([[2, 0], [2, -1], [1, 1]], device=device),
        torch.tensor([[1, 0], [1, 1], [0, 1]]).to(device),
    )

    def experts(x):
        rows, routing = safeops.moe_gather(x, ids, 3, ignore=-1)
        return safeops.moe_combine(rows.sin(), routing, x.cos())

    def round_trip(x):
        rows, indices, *_ = safeops.unpad_input(x, mask)
        return safeops.pad_input(rows.sin(), indices, 3, 2)

    return {
        "embedding": lambda x: safeops.embedding(ids.abs(), x).sin(),
        "index_select": lambda x: safeops.index_select(x, 1, ids[2]).sin(),
        "moe": experts,
        "unpad": round_trip,
        "varlen": lambda x: safeops.varlen_index_select(x, ids.new_tensor([0, 1, 3]), ids[2])[0].sin(),
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["embedding", "index_select", "moe", "unpad", "varlen"])
def test_every_way_to_differentiate_agrees(device, name):
    function, x = functions(device)[name], values((3, 2), torch.float64, device)
    wanted = torch.autograd.functional.jacobian(function, x)
    assert wanted.any()
    torch.testing.assert_close(torch.autograd.functional.jacobian(function, x, vectorize=True), wanted)
    torch.testing.assert_close(torch.func.jacrev(function)(x), wanted)
    torch.testing.assert_close(torch.func.jacfwd(function)(x), wanted)
    assert torch.autograd.gradcheck(function, x.requires_grad_(), check_forward_ad=True, fast_mode=True)


def test_jagged_ids(device):
    table = values((5, 4), torch.float32, device)
    ids = torch.nested.nested_tensor([[1, 4], [0]], layout=torch.jagged, device=device)
    assert torch.equal(safeops.embedding(ids, table).values(), table[[1, 4, 0]])
    assert caught(lambda: safeops.embedding(ids, table[:4])).value == 4
