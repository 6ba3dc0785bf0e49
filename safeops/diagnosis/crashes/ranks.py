"""Reads the rank out of the labels that torch and launchers put on a line."""

import re

# [rank3], [PG 0 Rank 3] and (Worker rank=3 pid=5): the process's own word.
_OWN = re.compile(r"[\[(](?:[^\[\]\n]{0,80}?[ (|,])?rank[ =:]{0,2}(\d{1,6})(?!\d)", re.IGNORECASE)
# torchrun --tee, mpirun --tag-output and inference servers, which may count within one machine or group.
_LAUNCHER = re.compile(r"\[default(\d{1,6})\]|\[\d+,(\d{1,6})\]<std|[_ \[]TP(\d{1,4})[ \]_]")
_SLURM_TASK = re.compile(r" *(\d{1,6}): ")  # srun --label
# What a label may be followed by and still belong to the text after it: more labels, and times.
_ONLY_LABELS = re.compile(r"(?:[^\[\]()]{0,40}[\])])?(?:[\s:|]|err>|out>|\[[^\[\]]*\]|\([^()]*\)|\[[\d;]*m)*")
_ROOT_CAUSE = re.compile(r"Root Cause.{0,600}?\brank\s*:\s*(\d{1,6})", re.DOTALL)
_FIRST_TO_FAIL = re.compile(r"\) local_rank: (\d{1,6})|-- Process (\d{1,6}) terminated")

# What launchers print about the process that failed first, the most exact first.
VERDICTS = (("Root Cause", _ROOT_CAUSE), (") local_rank: ", _FIRST_TO_FAIL), ("-- Process ", _FIRST_TO_FAIL))


def number(found: re.Match[str]) -> int:
    return int(found[found.lastindex or 0])


def labelled_rank(lead: str, *, adjacent: bool = False) -> int | None:
    """The rank of the text that follows `lead` on a line.

    Output without a label is often glued to another rank's progress bar or, in a log that lost its newlines, to
    another rank's line. `adjacent` refuses a label with other text after it.
    """
    *before, lead = re.split(r'Traceback \(|File \\?"', lead)
    for pattern in (_OWN, _LAUNCHER):
        if labels := list(pattern.finditer(lead)):
            last = labels[-1]
            end = last.end() - last[0].endswith("]")
            if not adjacent or _ONLY_LABELS.fullmatch(lead, end):
                return number(last)
    task = None if before else _SLURM_TASK.match(lead)
    return number(task) if task and (not adjacent or _ONLY_LABELS.fullmatch(lead, task.end())) else None
