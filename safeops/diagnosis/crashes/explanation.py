"""From the evidence in a log to what it means, both as data and as text."""

import io
import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from safeops.diagnosis.crashes.evidence import OTHER_FAILURES, Assertion, CudaError, Evidence
from safeops.diagnosis.crashes.fault_log import VERSION, FaultLog, Group
from safeops.diagnosis.crashes.kernels import GUARDED_OPS, USUAL_CAUSES
from safeops.diagnosis.crashes.ranks import VERDICTS
from safeops.diagnosis.crashes.tracebacks import op_on
from safeops.diagnosis.shared_memory import Shortage
from safeops.diagnosis.text import printable

Kind = Literal["device_assert", "triton_shared_memory", "fault_log", "unknown"]

_RERUN = "safeops run YOUR_COMMAND    (raises an ordinary exception with the bad value, its place and a fix)"
_SCAN = "safeops scan DATA --model NAME    (finds the bad rows of a dataset without running the model)"
_BLOCKING = "CUDA_LAUNCH_BLOCKING=1 YOUR_COMMAND    (slow, but the traceback then ends at the kernel that failed)"
_FIND_ASSERTION = "look for a line with 'Assertion' in the failing worker's own stderr; notebooks and Ray often hide it"


@dataclass
class Explanation:
    kind: Kind
    summary: str
    ops: list[str] = field(default_factory=list)
    rank: int | None = None
    causes: list[str] = field(default_factory=list)
    next: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # What only this kind has.
    rows: list[tuple[str, str]] = field(default_factory=list)  # The details in words. No label: a heading.

    def to_dict(self) -> dict[str, Any]:
        names = ("kind", "ops", "rank", "summary", "causes", "next", "notes")
        return {name: getattr(self, name) for name in names} | self.details

    def __str__(self) -> str:
        rows = list(self.rows)
        lists = {"likely": [f"{n}. {cause}" for n, cause in enumerate(self.causes, 1)], "next": self.next}
        for label, items in (*lists.items(), ("note", self.notes)):
            rows += [(" " if n else label, item) for n, item in enumerate(items)]
        lines = [self.summary, *(f"  {label:<10}{text}" if label else text for label, text in rows)]
        return "\n".join(map(printable, lines))


def explain(source: io.BufferedIOBase) -> Explanation:
    evidence = Evidence(source)
    asserted = evidence.assertions or any(error.asserted for error in evidence.errors.values())
    # A fault log may quote anything from a dataset, a crash log included.
    is_json = re.match(r'(\[\s*)?\{\s*"', evidence.opening)
    only_torn = is_json and evidence.faults.torn and '"version"' in evidence.opening
    if (evidence.faults.count and (is_json or not asserted)) or (only_torn and not asserted):
        explanation = _fault_log(evidence.faults)
    elif asserted:
        explanation = _device_assert(evidence)
    elif evidence.shortage and not (evidence.shortage_passed_over and (evidence.errors or evidence.other_failures)):
        explanation = _shared_memory(evidence, evidence.shortage)
    else:
        explanation = _unknown(evidence)
    if evidence.damaged:
        explanation.notes.append("the compressed data is cut short or damaged; this covers the part before that")
    return explanation


def _device_assert(evidence: Evidence) -> Explanation:
    # A line that was torn by other output reads as an unknown kernel's, so known ones come first.
    assertions = sorted(evidence.assertions.values(), key=lambda assertion: assertion.kernel is None)
    first = assertions[0] if assertions else None
    kernel = first.kernel if first else None
    errors = [error for error in evidence.errors.values() if error.asserted] or list(evidence.errors.values())
    ranks = _failed_ranks(evidence, assertions, errors)
    rank = ranks[0] if ranks else None
    error = next((error for error in errors if error.rank == rank), errors[0] if errors else None)
    ops = list(dict.fromkeys(op for each in assertions if each.kernel for op in each.kernel.ops))

    where = "" if rank is None else f" on rank {rank}"
    result = Explanation("device_assert", f"A device-side assert{where}: ", ops, rank, next=[_RERUN])
    if kernel:
        result.summary += f"{kernel.meaning}."
        result.causes = list(kernel.causes)
        if {"embedding", "nll_loss"} & set(kernel.ops):
            result.next.append(_SCAN)
    elif first:
        result.summary += "the kernel is not one that safeops knows, so the log cannot tell which op launched it."
        result.next = [_BLOCKING, "if its condition is about an index, pass that through safeops.checked_index first"]
    else:
        result.summary += "the log has no assertion line, so it cannot tell which op failed."
        result.causes = list(USUAL_CAUSES)
        result.next += [_FIND_ASSERTION, _BLOCKING]

    for assertion in assertions:
        name = " in ".join(filter(None, (assertion.function, assertion.place))) or "not named"
        result.rows += [("kernel" if assertion is first else "also", name), ("asserted", assertion.condition)]
    if ops:
        result.rows.append(("ops", ", ".join(ops)))
    if len(ranks) > 1:
        result.rows.append(("ranks", ", ".join(map(str, ranks))))
    result.details = {"ranks": ranks, "assertions": [_describe(assertion) for assertion in assertions]}
    _judge_traceback(result, error)
    if error and not error.asserted:
        result.notes.append(f"{error.text} is a consequence: after an assert, every CUDA call in the process fails")
    return result


def _failed_ranks(evidence: Evidence, assertions: list[Assertion], errors: list[CudaError]) -> list[int]:
    """An exception's label is torch's own global rank; an assertion has at best the launcher's."""
    raised = [error.rank for error in errors if error.rank is not None]
    printed = [assertion.rank for assertion in assertions if assertion.rank is not None]
    blamed = [evidence.verdicts[start] for start, _ in VERDICTS if start in evidence.verdicts]
    return list(dict.fromkeys(sorted(raised, key=lambda rank: rank not in printed) or printed or blamed[:1]))


def _describe(assertion: Assertion) -> dict[str, Any]:
    return {
        "kernel": assertion.function or None,
        "file": assertion.place or None,
        "condition": assertion.condition,
        "lines": assertion.count,
    }


def _judge_traceback(result: Explanation, error: CudaError | None) -> None:
    result.details["traceback"] = None
    if error is None:
        return
    op = op_on(error.line, result.ops or GUARDED_OPS) if error.line else None
    if error.blocking:
        verdict = "this line is likely the culprit: the run seems to have had CUDA_LAUNCH_BLOCKING=1"
    elif op:
        verdict = f"this line may be the culprit, since it seems to run {op}; so may an earlier call"
    else:
        subject = "this line" if error.line else "its last line"
        verdict = f"{subject} is probably innocent: kernels run behind Python, and a later call gets the error"
    if error.line:
        result.rows += [("traceback", str(error.line)), (" ", verdict)]
    else:
        result.rows.append(("traceback", verdict))
    line = str(error.line) if error.line else None
    result.details["traceback"] = {"line": line, "innocent": not (error.blocking or op)}


def _shared_memory(evidence: Evidence, shortage: Shortage) -> Explanation:
    rank = evidence.shortage_rank
    where = "" if rank is None else f" on rank {rank}"
    result = Explanation("triton_shared_memory", f"Out of shared memory{where}: {shortage.meaning}", rank=rank)
    result.next = shortage.fixes
    result.details = {"required": shortage.required, "limit": shortage.limit}
    if evidence.shortage_passed_over:
        result.notes.append("the autotuner passed over this configuration, which is harmless if another one fitted")
    return result


def _unknown(evidence: Evidence) -> Explanation:
    result = Explanation("unknown", "The log has no assertion line and no device-side assert, so it cannot tell.")
    result.notes = list(
        dict.fromkeys(note for words, note in OTHER_FAILURES.items() if words in evidence.other_failures)
    )
    if not evidence.opening:
        result.summary = "The log is empty, so it cannot tell."
        result.next = ["assertions go to stderr, so capture that too: YOUR_COMMAND 2>&1 | tee run.log"]
    elif error := next(iter(evidence.errors.values()), None):
        result.summary = f"The log ends in {error.text} and has no assertion line, so it cannot tell why."
        result.rank = error.rank
        result.causes = [
            "an earlier kernel asserted on a bad index, and its line went to a stderr that is not in this log",
            "the GPU had no memory left for the library's own workspace",
            "the CUDA libraries that were loaded do not match this torch or this card",
        ]
        result.next = [_RERUN, _FIND_ASSERTION, _BLOCKING]
    elif not result.notes:
        result.next = [_FIND_ASSERTION, _RERUN]
    return result


def _fault_log(log: FaultLog) -> Explanation:
    groups = sorted(log.groups.values(), key=lambda group: -group.count)
    ranks = sorted(log.ranks.values)
    summary = f"A safeops fault log with {_counted(log.count, 'fault')}: {log.raised} raised, {log.warned} warned of."
    result = Explanation("fault_log", summary, rank=ranks[0] if len(ranks) == 1 else None)
    result.ops = list(dict.fromkeys(op for group in groups if (op := group.text("op"))))
    if log.times:
        result.rows.append(("time", " to ".join(dict.fromkeys(log.times))))
    for group in groups:
        result.rows.append(
            ("", f"{_counted(group.count, 'fault')} in {group.text('op')}: {group.text('message') or ''}")
        )
        facts = {label: group.text(name) for label, name in _TEXTS.items()}
        facts |= {label: str(group.examples[name]) for label, name in _LISTS.items()}
        result.rows += [(label, text) for label, text in facts.items() if text]
    if {"embedding", "nll_loss"} & set(result.ops):
        result.next.append(_SCAN)
    if log.torn:
        result.notes.append(f"left out {_counted(log.torn, 'torn or damaged line')}")
    if log.newer:
        result.notes.append(
            f"{_counted(log.newer, 'record')} in a newer format version than {VERSION}, read as far as it is known: "
            "upgrade safeops"
        )
    if log.ungrouped:
        result.notes.append(f"not listed: {_counted(log.ungrouped, 'fault')} at further places")
    counts = {"faults": log.count, "raised": log.raised, "warned": log.warned, "torn": log.torn, "newer": log.newer}
    result.details = {**counts, "ranks": ranks, "groups": [_group_data(group) for group in groups]}
    return result


_TEXTS = {"where": "module", "called": "call_site", "text": "context", "cause": "cause", "fix": "fix"}
_LISTS = {"values": "value", "ranks": "rank", "steps": "step", "rows": "dataset_rows"}


def _group_data(group: Group) -> dict[str, Any]:
    texts = {name: group.text(name) for name in ("op", "message", *_TEXTS.values())}
    lists = {
        name.removesuffix("s") + "s": [
            str(value) if isinstance(value, float) and not math.isfinite(value) else value for value in examples.values
        ]
        for name, examples in group.examples.items()
    }
    return {"faults": group.count, **texts, **lists}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
