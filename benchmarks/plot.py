"""One picture of every case that has a target."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from benchmarks.figures import Figure
from benchmarks.results import Results
from benchmarks.targets import TARGETS, Target

_MET, _MISSED = "#1f77b4", "#d95f02"
_Point = tuple[str, Figure, Target, float]  # Label, figure, target, bound.


def _points(results: Results) -> list[_Point]:
    return [
        (f"{row.table}: {row.case}" + ", vs copy" * (key == "bandwidth"), row.figures[target.column], target, bound)
        for key, target in TARGETS.items()
        for row in results.rows()
        if key in row.targets and (bound := target.bound(results.on_gpu)) is not None
    ]


def _draw(axes: Axes, points: list[_Point], *, inverted: bool = False) -> None:
    for line, (_, figure, target, bound) in enumerate(points):
        values = [figure.value, figure.low or figure.value, figure.high or figure.value, bound]
        value, low, high, mark = (1 / one if inverted and not target.at_least else one for one in values)
        met = target.shortfall(figure.value, bound) <= 0
        axes.hlines(line, low, high, color=_MET if met else _MISSED)
        axes.plot(value, line, "o" if met else "X", color=_MET if met else _MISSED, markersize=5)
        axes.plot(mark, line, "|", color="black", markersize=9)
    axes.set_yticks(range(len(points)), [label for label, *_ in points], fontsize=7)
    axes.set_ylim(max(len(points), 1), -1)
    axes.grid(alpha=0.25)


def draw(results: Results, path: Path) -> None:
    points = _points(results)
    speeds, costs = ([point for point in points if point[1].unit == unit] for unit in ("ratio", "added share"))
    canvas = Canvas(figsize=(9, 2.5 + 0.16 * len(points)), layout="constrained")
    above, below = canvas.subplots(2, height_ratios=[len(speeds) + 2, len(costs) + 2])
    _draw(above, speeds, inverted=True)
    above.set_xscale("log")
    above.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    above.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    above.xaxis.set_minor_formatter(NullFormatter())
    above.set_xlabel("The peer's time over ours: further right is faster")
    _draw(below, costs)
    below.xaxis.set_major_formatter(PercentFormatter(1))
    below.set_xlabel("Added by the patch: further left is cheaper")
    canvas.suptitle(
        f"{results.title}\nMedians with their intervals. A bar is the target, and a cross misses it.", size=10
    )
    canvas.savefig(path, dpi=100)
