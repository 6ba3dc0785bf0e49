"""What a scan found."""

from dataclasses import asdict, dataclass
from typing import Any

from safeops.diagnosis.text import printable

_ROWS_SHOWN = 12


def counted(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(rows: list[int], count: int) -> str:
    more = count - len(rows[:_ROWS_SHOWN])
    return ", ".join(map(str, rows[:_ROWS_SHOWN])) + (f" and {more:,} more" if more else "")


@dataclass(frozen=True)
class Finding:
    """The rows that fault for one cause. `value` and `position` are those of the first of them."""

    headline: str
    kind: str
    column: str
    rows: list[int]
    value: int
    position: int | None
    cause: str
    fix: str

    def __str__(self) -> str:
        place = "" if self.position is None else f"[{self.position}]"
        lines = {
            "rows": listed(self.rows, len(self.rows)),
            "where": f"{printable(self.column)}{place} of row {self.rows[0]}",
            "cause": self.cause,
            "fix": self.fix,
        }
        details = (f"  {label:<8}{text}" for label, text in lines.items())
        return "\n".join([f"{counted(len(self.rows))}: {self.headline}", *details])


@dataclass(frozen=True, repr=False)
class Report:
    """`rows` is sorted and numbered from 0, as the dataset is indexed. `notes` says what was assumed or left out."""

    rows: list[int]
    scanned: int
    findings: list[Finding]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        found = f"{len(self.rows):,}" if self.rows else "none"
        blocks = [f"safeops scan: {found} of {counted(self.scanned)} would fault", *map(str, self.findings)]
        notes = "\n".join(f"note: {note}" for note in self.notes)
        return "\n\n".join([*blocks, notes] if notes else blocks)
