import asyncio

import pytest
import torch

import safeops


def look_up(device, index):
    return safeops.embedding(torch.tensor([index], device=device), torch.ones(3, 2, device=device))


def test_a_bare_call_raises_at_once(device):
    with pytest.raises(safeops.IndexOutOfRangeError):
        look_up(device, 3)


def test_a_scope_owns_only_the_faults_made_inside_it(device, deferred):
    look_up(device, 7)
    with safeops.scope():
        look_up(device, 1)
        with pytest.raises(safeops.IndexOutOfRangeError) as inner, safeops.scope():
            look_up(device, 8)
    with pytest.raises(safeops.IndexOutOfRangeError) as outer:
        safeops.check()
    assert (inner.value.value, outer.value.value) == (8, 7)


def test_a_healthy_scope_can_read_while_a_fault_is_pending_around_it(device, deferred):
    look_up(device, 7)
    with safeops.scope():
        assert look_up(device, 1).sum().item() == 2
        safeops.check()
    with pytest.raises(safeops.IndexOutOfRangeError):
        safeops.check()


def test_tasks_on_one_thread_keep_their_own_faults(device, deferred):
    async def serve(index):
        try:
            with safeops.scope():
                rows = look_up(device, index)
                await asyncio.sleep(0)
                return rows.sum().item()
        except safeops.IndexOutOfRangeError as error:
            return error.value

    async def serve_all():
        return await asyncio.gather(*map(serve, [0, 50, 1, 60]))

    assert asyncio.run(serve_all()) == [2, 50, 2, 60]


def test_a_fault_is_raised_in_place_of_the_error_that_it_likely_caused(device, deferred):
    with pytest.raises(safeops.IndexOutOfRangeError) as raised, safeops.scope():
        look_up(device, 7)
        raise ZeroDivisionError
    assert isinstance(raised.value.__context__, ZeroDivisionError)


def test_an_interrupt_goes_first_and_the_fault_is_printed(device, deferred, capsys):
    with pytest.raises(KeyboardInterrupt), safeops.scope():
        look_up(device, 7)
        raise KeyboardInterrupt
    assert "id 7 is outside" in capsys.readouterr().err


def test_check_and_a_scopes_end_raise_even_when_skipping(device, timing, recwarn):
    with safeops.configure(on_fault="skip"):
        with pytest.raises(safeops.IndexOutOfRangeError), safeops.scope():
            look_up(device, 7).sum().item()
        look_up(device, 8)
        with pytest.raises(safeops.IndexOutOfRangeError, match="id 8"):
            safeops.check()
        safeops.check()
