"""`safeops.scan`: read a dataset once, a chunk at a time, and check it against a model's limits."""

from typing import Any

import torch

from safeops.diagnosis.text import printable
from safeops.scanning.checks import check_chunk
from safeops.scanning.chunks import Chunk
from safeops.scanning.columns import Role, role_of
from safeops.scanning.limits import Limits
from safeops.scanning.models import limits_of
from safeops.scanning.progress import progress_bar
from safeops.scanning.report import Report
from safeops.scanning.sources import source_of
from safeops.scanning.tally import Tally


def scan(dataset: Any, model: Any, *, tokenizer: Any = None, progress: bool = True) -> Report:
    """Find every row of a tokenized dataset that would fault in a model, without running the model.

    Args:
        dataset: A `datasets.Dataset`, a torch Dataset, any iterable of dicts, or a DataLoader.
        model: A model, its config, or its name or path. No weights are loaded.
        tokenizer: Lets the report name tokens and tell causes apart.
        progress: Whether to show progress on stderr.

    Returns:
        A report that prints by cause. `report.rows` holds the numbers of all rows that would fault.

    Raises:
        ValueError: The dataset is not tokenized, or the model's config cannot be read.
        TypeError: `dataset` or `model` is of a kind that cannot be scanned.
    """
    source = source_of(dataset)
    # Samplers and collators draw random numbers, and the run that follows must not notice.
    with torch.random.fork_rng(devices=[]):
        limits = limits_of(model)
        tally = Tally(limits, tokenizer)
        with progress_bar(source.rows, progress) as advance:
            for chunk in source.read(lambda name: _is_wanted(name, limits, source.collated)):
                _require_tokens(chunk, limits, first=not tally.scanned)
                tally.add(chunk, check_chunk(chunk, limits))
                advance(len(chunk.rows))
    return tally.report(source.note)


def _is_wanted(name: str, limits: Limits, collated: bool) -> bool:
    role = role_of(name)
    if role is None or name in limits.foreign:
        return False
    if role.part == "attention_mask":
        tables = [stack.positions for stack in (limits.inputs, limits.decoder) if stack and stack.positions]
        return any(collated or positions.counts == "attended" for positions in tables)
    return True


def _require_tokens(chunk: Chunk, limits: Limits, first: bool) -> None:
    """A scan that had nothing to check must not look clean."""
    roles = {name: role_of(name) or Role("") for name in chunk.columns}
    ids = [name for name, role in roles.items() if role.part == "input_ids"]
    for name in ids:
        if stray := chunk.columns[name].stray:
            row, what = stray
            raise ValueError(f"column '{printable(name)}' holds {what} in row {chunk.rows[row]}, not integer token ids")
    needs_ids = limits.inputs is not None and "inputs_embeds" not in chunk.names
    if ids or not first or (not needs_ids and Role("labels") in roles.values()):
        return
    has = f"its columns are {printable(', '.join(map(repr, chunk.names)))}" if chunk.names else "it has no columns"
    if needs_ids:
        raise ValueError(f"the dataset has no 'input_ids' column, nor another of token ids: {has}. Tokenize it first")
    raise ValueError(f"the dataset has no 'labels' column: {has}")
