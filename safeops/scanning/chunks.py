"""The one form that every kind of dataset is read into: a few million values at a time, flat, with offsets."""

import array as typed
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Wanted = Callable[[str], bool]

_MOST_VALUES = 1 << 19
_MOST_ROWS = 4096
_INT64 = np.iinfo(np.int64)


@dataclass(frozen=True)
class Column:
    """Sequence `i` is `values[offsets[i]:offsets[i + 1]]` and belongs to the chunk's row `owners[i]`.

    A scalar is a sequence of one, a nested row owns several sequences, and a null item reads as 0.
    What is no integer reads as 0 or 1, or is left out.
    """

    values: Array
    offsets: Array
    owners: Array
    depth: int  # 0 for scalars, 1 for lists, more for nested lists.
    dtype: str
    nulls: Array  # The chunk's rows that are missing or null, or hold a null.
    stray: tuple[int, str] | None = None  # The first of the chunk's rows that holds no integers, and what it holds.

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def sequences_of(self, places: Array) -> Array:
        return np.searchsorted(self.offsets, places, side="right") - 1

    def count(self, flags: Array) -> Array:
        """How many of each sequence's values are flagged."""
        return np.diff(np.searchsorted(np.flatnonzero(flags), self.offsets))


@dataclass(frozen=True)
class Chunk:
    rows: Array  # The number by which the user knows each row.
    columns: Mapping[str, Column]
    names: tuple[str, ...]  # Of all columns, also those that were not read.
    collated: bool = False  # One batch of a DataLoader, whose rows may be padded to the longest.


def offsets_from(lengths: Array) -> Array:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def distinct(rows: Array) -> Array:
    """np.unique, many times faster on numbers that are nearly sorted."""
    rows = np.sort(rows)
    return np.concatenate([rows[:1], rows[1:][rows[1:] != rows[:-1]]])


def is_listed(cell: Any) -> bool:
    return isinstance(cell, (list, tuple, range, typed.array)) or getattr(cell, "ndim", 0) > 0


@dataclass
class _Collector:
    """Gathers one column from Python values, numpy arrays and tensors."""

    sequences: list[Array] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    present: list[int] = field(default_factory=list)
    nulls: list[int] = field(default_factory=list)
    depth: int = 0
    stray: tuple[int, str] | None = None

    def add(self, row: int, cell: Any, depth: int = 0) -> int:
        """Take a cell, and return how many values it held."""
        if cell is None:
            self.nulls.append(row)
            return 0
        if hasattr(cell, "detach"):
            cell = (cell.float() if cell.is_floating_point() else cell).detach().cpu().numpy()
        elif hasattr(cell, "as_py"):
            return self.add(row, cell.as_py(), depth)
        listed = is_listed(cell)
        if listed:
            first = next((item for item in cell if item is not None), None)
            if is_listed(first):
                return sum(self.add(row, item, depth + 1) for item in cell)
        self.depth = max(self.depth, depth + listed)
        sequence = self._numbers(row, cell if listed else [cell])
        self.sequences.append(sequence)
        self.owners.append(row)
        return len(sequence)

    def _numbers(self, row: int, items: Any) -> Array:
        try:
            array = np.array(items)  # A copy: a generator may fill the same buffer again.
        except ValueError:
            return self._give_up(row, "a mix of lists and numbers")
        if array.dtype.kind in "ib" or not len(array):
            return array if len(array) else array.astype(np.int8)
        if array.dtype.kind == "u":
            return np.minimum(array, _INT64.max).astype(np.int64) if array.itemsize == 8 else array
        if array.dtype.kind not in "fO":
            return self._give_up(row, "text")
        if all(item is None or isinstance(item, (int, np.integer)) for item in items):
            if any(item is None for item in items):
                self.nulls.append(row)
            # Integers beyond 64 bits are as far outside every table at the end of that range.
            return np.array([min(max(int(item or 0), _INT64.min), _INT64.max) for item in items], np.int64)
        if array.dtype.kind == "f":
            self.stray = self.stray or (row, "floats")
            return np.asarray(array != 0)  # Of floats, only a mask is of any use.
        odd = next(item for item in items if item is not None and not isinstance(item, int))
        return self._give_up(row, f"a {type(odd).__name__}")

    def _give_up(self, row: int, what: str) -> Array:
        self.stray = self.stray or (row, what)
        return np.zeros(0, np.int8)

    def column(self, rows: int) -> Column:
        values = np.concatenate(self.sequences) if self.sequences else np.zeros(0, np.int64)
        nulls = np.ones(rows, bool)
        nulls[self.present] = False
        nulls[self.nulls] = True
        return Column(
            values=values.view(np.uint8) if values.dtype == bool else values,
            offsets=offsets_from(np.array([len(sequence) for sequence in self.sequences], np.int64)),
            owners=np.array(self.owners, np.int64),
            depth=self.depth,
            dtype=values.dtype.name,
            nulls=np.flatnonzero(nulls),
            stray=self.stray,
        )


def chunks_of_rows(rows: Iterable[tuple[int, Any]], wanted: Wanted, collated: bool = False) -> Iterator[Chunk]:
    """Read numbered rows, each a mapping from column names to cells."""
    remaining = iter(rows)
    while True:
        numbers: list[int] = []
        names: dict[str, None] = {}
        collectors: dict[str, _Collector] = {}
        values = 0
        for number, row in remaining:
            if row is not None and not isinstance(row, Mapping):
                raise TypeError(
                    f"row {number} is a {type(row).__name__}; scan needs dicts such as {{'input_ids': [...]}}"
                )
            for name, cell in (row or {}).items():
                if name not in names:
                    names[name] = None
                    if wanted(str(name)):
                        collectors[name] = _Collector()
                if name in collectors:
                    collectors[name].present.append(len(numbers))
                    values += collectors[name].add(len(numbers), cell)
            numbers.append(number)
            if not collated and (values >= _MOST_VALUES or len(numbers) >= _MOST_ROWS):
                break
        if not numbers:
            return
        columns = {str(name): collector.column(len(numbers)) for name, collector in collectors.items()}
        yield Chunk(np.array(numbers, np.int64), columns, tuple(map(str, names)), collated)
