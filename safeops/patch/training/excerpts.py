"""Picks from a faulty batch the runs of ids by which its bad rows can be found in the dataset."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from safeops.diagnosis.sighting import Sighting

Excerpt = tuple[list[int], int]  # The ids, and where among them the fault is.

# Whose index can be a column of the data. Others get theirs from a computation, and a match would be chance.
_READ_FROM_DATA = ("embedding", "embedding_bag", "nll_loss", "one_hot", "multi_margin_loss", "gather", "index")
_COLUMNS = ("input_ids", "decoder_input_ids", "labels")
_NEIGHBOURS = 32
_MOST_ROWS = 8  # Each costs a pass over the dataset.


def excerpts(sighting: Sighting, batches: Sequence[Any]) -> Iterator[Excerpt]:
    """One for each bad row. `batches` are those that the fault may be from, oldest first."""
    as_wide = [
        (ids, batch.get("attention_mask") if name == "input_ids" else None)
        for name in _COLUMNS
        for batch in reversed(batches)
        if isinstance(batch, Mapping)
        and isinstance(ids := batch.get(name), Tensor)
        and ids.dim() == 2
        and ids.shape[1:] == sighting.shape[-1:]
    ]
    source = next(
        (ids for ids, _ in as_wide if ids.shape == sighting.shape and ids[sighting.position] == sighting.value), None
    )
    if source is None and as_wide and sighting.op != "nll_loss" and _counts_up(sighting.around):
        yield from _too_long(sighting, *as_wide[0])
    elif sighting.op in _READ_FROM_DATA:
        yield [int(value) for value in sighting.around], sighting.around_at
        if source is not None:
            yield from _further_rows(sighting, source)


def _further_rows(sighting: Sighting, ids: Tensor) -> Iterator[Excerpt]:
    for row in (sighting.rows or ())[1:_MOST_ROWS]:
        tokens = ids[row].tolist()
        bad = (at for at, token in enumerate(tokens) if _is_outside(sighting, token))
        if (column := next(bad, None)) is not None:
            yield _around(tokens, column)


def _is_outside(sighting: Sighting, token: int) -> bool:
    past = sighting.high is not None and token >= sighting.high
    return token != sighting.ignore and (past or token < (sighting.low or 0))


def _too_long(sighting: Sighting, ids: Tensor, mask: object) -> Iterator[Excerpt]:
    """A position is in no dataset, but the tokens of the row that reaches it are."""
    rows, column = ids.tolist(), sighting.position[-1]
    if ids.shape == sighting.shape and sighting.rows and len(sighting.rows) < len(rows):
        yield _around(rows[sighting.position[0]], column)
        return
    # The rows share their positions, so padding makes every one of them look too long.
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        lengths = mask.count_nonzero(1).tolist()
    else:
        lengths = list(map(_unpadded, rows))
    for row in sorted(range(len(rows)), key=lambda row: -lengths[row])[:_MOST_ROWS]:
        if lengths[row] > column:
            # Clear of the padding, on whichever side that is.
            yield _around(rows[row], min(max(column, len(rows[row]) - lengths[row]), lengths[row] - 1))


def _unpadded(tokens: list[int]) -> int:
    """Its length without the run of equal ids at one end. A single id there may be a token."""
    ends = (sum(1 for _ in next(itertools.groupby(side))[1]) for side in (tokens, tokens[::-1]))
    padding = max(ends)
    return len(tokens) - (padding if padding > 1 else 0)


def _around(tokens: list[int], column: int) -> Excerpt:
    start = max(0, column - _NEIGHBOURS)
    return tokens[start : column + _NEIGHBOURS], column - start


def _counts_up(values: Sequence[float]) -> bool:
    steps = [after - before for before, after in itertools.pairwise(values)]
    return 2 * steps.count(1) > len(steps) > 1
