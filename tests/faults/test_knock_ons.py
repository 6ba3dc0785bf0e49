"""One mistake is one report, and a report does not swallow the mistakes of later batches."""

import json

import pytest
import torch
import torch.nn.functional as F

import safeops
from support.models import VOCAB, llama, token_ids, with_entry

pytestmark = [pytest.mark.filterwarnings("ignore:safeops"), pytest.mark.usefixtures("patched")]


@pytest.fixture
def reported(tmp_path, timing):
    log = tmp_path / "faults.jsonl"

    def ops():
        with pytest.raises(safeops.IndexOutOfRangeError):
            safeops.check()
        return [json.loads(line)["op"] for line in log.read_text().splitlines()]

    with safeops.configure(on_fault="skip", log=log):
        yield ops


@torch.no_grad()
def test_a_label_that_three_lines_of_a_loss_read_is_one_report(device, reported):
    logits, labels = torch.randn(2, 3, device=device), torch.tensor([0, 7], device=device)
    F.cross_entropy(logits, labels).item()
    logits.gather(1, labels[:, None]).tolist()
    logits[0][labels].tolist()
    assert reported() == ["nll_loss"]


@torch.no_grad()
def test_a_later_batchs_label_is_reported_though_an_earlier_input_had_its_value(device, reported):
    model, ids = llama(device), token_ids(device)
    bad = with_entry(ids, (1, 2), VOCAB)
    model(bad, labels=bad).loss.item()
    for _ in range(3):
        model(ids, labels=bad).loss.item()
    assert reported() == ["embedding", "nll_loss", "nll_loss", "nll_loss"]


@torch.no_grad()
def test_outside_a_model_a_place_is_excused_only_once(device, reported):
    table, bad = torch.randn(3, 3, device=device), torch.tensor([0, 1, 7], device=device)
    F.embedding(bad, table).tolist()
    for _ in range(3):
        F.cross_entropy(table, bad).item()
    assert reported() == ["embedding", "nll_loss", "nll_loss"]


def test_a_later_backward_that_meets_the_same_value_is_reported(device, deferred):
    class BadInBackward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad[bad])

    x, bad = torch.ones(2, device=device, requires_grad=True), torch.tensor([0, 5], device=device)
    optimizer = torch.optim.SGD([x])  # It still owes the first fault a step.
    for faulty in (lambda: x[bad], lambda: BadInBackward.apply(x).sum().backward()):
        faulty()
        with pytest.raises(safeops.IndexOutOfRangeError):
            safeops.check()
    optimizer.zero_grad()


def test_a_loss_in_chunks_does_not_repeat_the_embeddings_report(device, tmp_path, timing):
    table, ids = torch.nn.Embedding(5, 5).to(device), torch.tensor([9, 1] * 3, device=device)
    optimizer, log = torch.optim.SGD(table.parameters()), tmp_path / "faults.jsonl"
    with safeops.configure(on_fault="skip", log=log):
        sum(map(F.cross_entropy, table(ids).chunk(3), ids.chunk(3))).backward()
        optimizer.step()
    assert len(log.read_text().splitlines()) == 1
