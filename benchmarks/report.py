"""Writes the tables of docs/benchmarks.md from the data."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.figures import Row
from benchmarks.results import Results
from benchmarks.targets import standings

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *lines))


def _table(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row.figures))
    return _markdown(
        ["Case", *columns], ([row.case, *(str(row.figures.get(one, "")) for one in columns)] for row in rows)
    )


def targets_table(results: Results) -> str:
    return _markdown(["Work", "Target", "Worst case", "Verdict"], standings(results.rows(), results.on_gpu))


def _machine(results: Results, plot: Path, page: Path) -> str:
    runs = results.suites.values()
    versions = dict.fromkeys(f"{name} {number}" for run in runs for name, number in run["versions"].items())
    dates = " and ".join(sorted({run["date"] for run in runs}))
    text = f"{results.title}; {results.hardware['dtype']}; {', '.join(versions)}; {dates}.\n"
    return text + f"\n![Every case that has a target]({os.path.relpath(plot, page.parent)})\n" * plot.exists()


def _block(name: str, results: Results, folder: Path, page: Path) -> str:
    if name == "machines":
        return _machine(results, results.path(folder).with_suffix(".png"), page)
    if name == "targets":
        return targets_table(results)
    rows = [row for row in results.rows() if row.table == name]
    return _table(rows) if rows else ""


def _machines(folder: Path) -> list[Results]:
    """A quick run stands only for a machine that has no full one."""
    found = [Results.read(path) for path in sorted(folder.glob("*.json"))]
    in_full = {results.hardware["name"] for results in found if results.size == "full"}
    return [results for results in found if results.size == "full" or results.hardware["name"] not in in_full]


def rewrite(page: Path, folder: Path) -> None:
    machines = _machines(folder)
    if not machines:
        raise ValueError(f"there are no results in {folder}: run `python -m benchmarks` first")

    def fill(match: re.Match[str]) -> str:
        parts = [(results.title, _block(match[2], results, folder, page)) for results in machines]
        titled = len(machines) > 1 and match[2] != "machines"
        body = "\n".join(f"**{title}**\n\n" * titled + text for title, text in parts if text) or "Not measured.\n"
        return f"{match[1]}\n{body}\n{match[3]}"

    page.write_text(_BLOCK.sub(fill, page.read_text(encoding="utf-8")), encoding="utf-8")
