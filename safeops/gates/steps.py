"""The decision at an optimizer step: take it, drop it, or drop it and raise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from safeops.faults import endings
from safeops.faults.captures import is_capturing
from safeops.faults.fault import Fault
from safeops.faults.log import log_fault
from safeops.faults.notices import count_dropped_step, tallies, warn, warn_of_skip
from safeops.faults.owners import Owner, Strand, current, owners
from safeops.faults.settings import settings
from safeops.faults.sites import TRAINING
from safeops.faults.taints import Taint, parameters_of, trains_modules
from safeops.faults.untraced import untraced
from safeops.faults.verdicts import deliver, is_distributed, raise_fault, too_many_skips
from safeops.gates.passing import new_faults
from safeops.gates.ranks import agree, groups_for

_NO_GROUP = (
    "other ranks may hold gradients of this batch, so it is raised at every optimizer step from here on. To go on "
    "after it, pass group: safeops.configure(group=torch.distributed.group.WORLD)"
)
_CAUGHT = "this optimizer step is dropped: a fault was caught earlier in it, and zero_grad() was not called since"

# For a step that was decided before the optimizer's own hook, as GradScaler needs: whether it is dropped.
decided: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()


def decide_early(optimizer: Optimizer) -> bool:
    """Decide now, once for this step. The caller removes the entry from `decided` when the step is over."""
    if optimizer not in decided:
        decided[optimizer] = decide(optimizer)
    return decided[optimizer]


@untraced
def decide(optimizer: Optimizer) -> bool:
    """Returns whether the step is dropped, and then its gradients are None. They also are if this raises for it."""
    if is_capturing():
        return False
    owner = current()
    groups = groups_for(optimizer, owner.strand)
    fresh = [fault for _, fault in new_faults()]
    taint = owner.strand.taint
    if taint is None or not taint.applies_to(optimizer):
        taint = _taint_of_finished_thread(optimizer)
    if taint is None:
        taint, theirs = _taint_of_worker_thread(optimizer, owner.strand)
        fresh += theirs
    if taint is None and not groups:
        for fault in fresh:
            deliver(owner, fault)
    # The step deals with what was warned of during it, so a later check() must not raise that.
    for each in owner.lineage():
        each.held = None
    if groups:
        return _decide_together(owner, optimizer, taint, fresh, groups)
    if taint is None:
        return False

    _drop(optimizer)
    if is_distributed():
        raise_fault(owner, taint.fault, _NO_GROUP, logged=not fresh)
    never_raised = taint.open
    taint.was_dropped_by(optimizer)
    if settings.on_fault == "skip":
        _skip_step(owner, taint, fresh)
    elif fresh or never_raised:
        raise_fault(owner, fresh[0] if fresh else taint.fault, logged=not fresh)
    else:
        warn(taint.fault, f"{_CAUGHT}: {taint.fault.headline}")
    return True


def _decide_together(
    owner: Owner, optimizer: Optimizer, taint: Taint | None, fresh: list[Fault], groups: Sequence[Any]
) -> bool:
    skipping = settings.on_fault == "skip"
    if skipping:
        _warn_of(fresh)
    # When raising, even a fault that taints nothing stops every rank: one that raised alone would leave them waiting.
    own = taint.fault if taint is not None else None if skipping or not fresh else fresh[0]
    fault = agree(own, groups)
    if fault is None:
        return False
    _drop(optimizer)
    owner.strand.owes_error = False
    if taint is None:  # Another rank's gradients are in this rank's other optimizers too.
        taint = owner.strand.taint = Taint(replace(fault, serials=()))
    taint.was_dropped_by(optimizer)
    if not skipping:
        if own is not None and fresh:
            log_fault(own, "raised")
        raise_fault(owner, fault, logged=True)
    if own is None and not taint.counted:
        warn_of_skip(fault, f'on_fault="skip": the step is dropped on every rank, for this fault on rank {fault.rank}')
    _skip_step(owner, taint, [])
    return True


def _skip_step(owner: Owner, taint: Taint, fresh: list[Fault]) -> None:
    if not taint.counted:
        taint.counted = True
        count_dropped_step()
        if settings.max_skips is not None and tallies.recent.steps > settings.max_skips:
            raise_fault(owner, taint.fault, too_many_skips(), logged=not fresh)
    _warn_of(fresh)


def _warn_of(fresh: list[Fault]) -> None:
    for fault in fresh:
        log_fault(fault, "warned")
        outcome = "this optimizer step is dropped" if fault.sighting.training else "the results of its batch are wrong"
        warn_of_skip(fault, f'on_fault="skip": {outcome}')


def _drop(optimizer: Optimizer) -> None:
    # Zeros would still move the weights, by momentum and decay.
    for parameter in parameters_of(optimizer):
        parameter.grad = None


def _taint_of_finished_thread(optimizer: Optimizer) -> Taint | None:
    endings.bury_orphans()
    for strand in list(endings.tainted_strands):
        taint = strand.taint
        if taint and taint.applies_to(optimizer) and trains_modules(optimizer, taint.fault.serials) is not False:
            endings.answered(strand)
            return taint
    return None


def _taint_of_worker_thread(optimizer: Optimizer, strand: Strand) -> tuple[Taint | None, list[Fault]]:
    """A live thread ran this optimizer's own modules with gradients on, so its fault is this step's."""
    for other in owners.snapshot():
        if other.strand is strand or other.strand.finished or other.closed or other.parent:
            continue
        other.ledgers[TRAINING].wait()
        record, taint = other.ledgers[TRAINING].peek(), other.strand.taint
        if record and trains_modules(optimizer, record["modules"]) and (fault := other.collect()):
            return other.strand.taint, [fault]
        if taint and taint.open and trains_modules(optimizer, taint.fault.serials):
            return taint, []
    return None, []
