"""What becomes of a fault once it is taken: it is raised, or it is a warning and the run goes on."""

from typing import NoReturn

import torch

from safeops.faults.fault import Fault
from safeops.faults.log import log_fault
from safeops.faults.notices import tallies, tell, warn_of_skip
from safeops.faults.owners import Owner
from safeops.faults.settings import settings


def is_distributed() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def in_data_worker() -> bool:
    """No gate follows a DataLoader's worker, and its batch would be trained on: there every fault raises at once."""
    return torch.utils.data.get_worker_info() is not None


def too_many_skips() -> str:
    return f"faults keep coming: more than max_skips={settings.max_skips} were skipped, so the run stops here"


def raise_fault(owner: Owner, fault: Fault, *notes: str, logged: bool = False) -> NoReturn:
    owner.held = None
    taint = owner.strand.taint
    # Other ranks may already hold the faulty gradients, so there only an optimizer gate can end the taint.
    if fault.sighting.training and taint is not None and not is_distributed():
        taint.was_raised()
    if not logged:
        log_fault(fault, "raised")
    raise fault.error(*notes)


def deliver(owner: Owner, fault: Fault, *, in_time: bool = False) -> None:
    """For a fault met in passing: at a call, a host read, a save. `in_time`: raising stops the op that made it."""
    stopped = fault.with_sighting(overwrote=False) if in_time else fault
    if owner.strict or in_data_worker():
        raise_fault(owner, stopped)
    elif settings.on_fault == "skip":
        _skip(owner, fault)
    elif fault.sighting.training and is_distributed() and (settings.group is not None or owner.strand.agrees):
        # Raising here would pair this rank's next all-reduce with its peers' previous one.
        if not is_knock_on(fault, owner.held):
            owner.held, owner.strand.owes_error = fault, True
            log_fault(fault, "raised")
            tell(fault.message("every rank will raise this at the optimizer step"))
    else:
        raise_fault(owner, stopped)


def _skip(owner: Owner, fault: Fault) -> None:
    if is_knock_on(fault, owner.held):
        return
    taint = owner.strand.taint
    feeds_a_step = fault.sighting.training and taint is not None and taint.has_optimizers()
    if not feeds_a_step:
        tallies.recent.loose += 1
        if settings.max_skips is not None and tallies.recent.loose > settings.max_skips:
            raise_fault(owner, fault, too_many_skips())
    owner.held = fault
    log_fault(fault, "warned")
    outcome = "the step that it feeds will be dropped" if feeds_a_step else "the results of this batch are wrong"
    warn_of_skip(fault, f'on_fault="skip": {outcome}')


def is_knock_on(fault: Fault, earlier: Fault | None) -> bool:
    """The same mistake further down the same batch: the id as a label, or the positions in the next layer."""
    if earlier is None:
        return False
    new, old = fault.sighting, earlier.sighting
    if new.op == old.op and new.operand != old.operand:
        return new.user == old.user
    if not earlier.covers(new.value):
        return False
    if new.op == old.op:
        return fault.module != earlier.module and new.around == old.around
    return new.op == "nll_loss" or (fault.module is not None and earlier.module is not None)
