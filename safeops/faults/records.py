"""Reads a kernel's record."""

import math
from typing import Any

from safeops.diagnosis.sighting import Line, Number, Sighting
from safeops.faults.callers import author_of, graph_places, line_at
from safeops.faults.sites import TRAINING, Site, site_numbered

Record = dict[str, Any]

UNBOUNDED = 2**63 - 1
_DTYPES = ("uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


def site_of(record: Record) -> Site:
    """A launch from a graph's own Python has the place of that line."""
    line = line_at(*record["inner"])
    return site_numbered(record["site"], **dict(graph_places.get(line.file, {}).get(line.number, ()) if line else ()))


def _user_line(traced: Line | None, running: Line | None) -> Line | None:
    """The traced frames are further in than the running ones, but may all be a library's."""
    return max(filter(None, (traced, running)), key=lambda line: author_of(line.file), default=None)


def sighting_of(record: Record) -> Sighting:
    site = site_of(record)
    shape, position = record["shape"], _unravel(record["positions"][0], record["shape"])
    if site.shifted:
        shape, position = (*shape[:-1], shape[-1] + (not site.padded)), (*position[:-1], position[-1] + 1)
    low, high = _limits(record, site.operand)
    any_valid = record["least_valid"] <= record["greatest_valid"]
    # NaN is neither least nor greatest.
    any_ordered = record["least"] <= record["greatest"]
    return Sighting(
        op=site.op,
        value=record["values"][0],
        low=low,
        high=high,
        operand=site.operand,
        count=record["count"],
        position=position,
        shape=shape,
        rows=record["rows"] if shape and record["row_count"] == len(record["rows"]) else None,
        dtype=_DTYPES[record["dtype"]],
        device="cpu" if record["device"] < 0 else f"cuda:{record['device']}",
        ignore=record["ignore"] if site.operand == "index" and record["ignore"] >= -UNBOUNDED else None,
        detail=record["detail"] if site.detail is None else site.detail,
        remark=site.remark,
        offenders=record["values"],
        least=record["least"] if any_ordered else None,
        greatest=record["greatest"] if any_ordered else None,
        least_valid=record["least_valid"] if any_valid else None,
        greatest_valid=record["greatest_valid"] if any_valid else None,
        around=record["around"],
        around_at=record["positions"][0] - record["around_begin"],
        user=_user_line(site.user, line_at(*record["user"])),
        inner=site.inner or line_at(*record["inner"]),
        training=bool(record["site"] & TRAINING),
        overwrote=site.overwrites,
    )


def _limits(record: Record, operand: str) -> tuple[Number | None, Number | None]:
    low, high = record["low"], record["high"]
    if operand in ("mass", "condition"):
        return None, None
    # The only real limit above 1 is the dtype's own.
    return low, None if high == UNBOUNDED or (operand == "range" and high > 1) else high


def _unravel(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
