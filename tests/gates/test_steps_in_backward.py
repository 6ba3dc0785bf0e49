"""An optimizer for each parameter, stepped from its gradient hook. On CUDA that runs on autograd's own thread."""

import _thread
from concurrent.futures import Future
from contextlib import nullcontext

import pytest
import torch

import safeops
from support.training import Net, assert_same, batch, state_of

pytestmark = pytest.mark.filterwarnings("ignore:safeops")


def on_a_native_thread(function):
    """Like autograd's, it is unknown to the threading module."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    _thread.start_new_thread(run, ())
    return outcome.result()


def train(device, numbers, *, bad=None, whole=True, elsewhere=False):
    model = Net().to(device)
    optimizers = {weight: torch.optim.AdamW([weight]) for weight in model.parameters()}

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(step)
    raised = []
    for number in numbers:
        ids = batch(number, number == bad, device)
        # In parts, no module on the fault's stack holds the head.
        loss = model(ids) if whole else model.head(model.table(ids)).square().mean()
        try:
            on_a_native_thread(loss.backward) if elsewhere else loss.backward()
        except safeops.IndexOutOfRangeError:
            raised.append(number)
            model.zero_grad()
    return state_of(model, *optimizers.values()), raised


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("scoped", [False, True])
def test_every_optimizer_drops_the_bad_step_and_no_other(device, deferred, on_fault, whole, elsewhere, scoped):
    with safeops.patch_torch(), safeops.configure(on_fault=on_fault), safeops.scope() if scoped else nullcontext():
        ours, raised = train(device, range(4), bad=2, whole=whole, elsewhere=elsewhere)
    assert raised == ([2] if on_fault == "raise" else [])
    assert_same(ours, train(device, [0, 1, 3])[0])
