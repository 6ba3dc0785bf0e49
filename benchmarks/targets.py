"""The speed that safeops is meant to have, and how measured rows stand against it."""

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.figures import Figure, Row, show


@dataclass(frozen=True)
class Target:
    work: str
    column: str  # The figure that is judged, in each row that names the target.
    at_least: bool
    cpu: float | None
    gpu: float

    def bound(self, on_gpu: bool) -> float | None:
        return self.gpu if on_gpu else self.cpu

    def shortfall(self, value: float, bound: float) -> float:
        return bound - value if self.at_least else value - bound


TARGETS = {
    "lookup": Target("Embedding and index_select, forward, vs stock", "vs stock", True, 1.0, 1.0),
    "bandwidth": Target("The same when large, vs a plain copy", "vs copy", True, None, 0.85),
    "backward": Target("Embedding, forward + backward, vs stock", "vs stock", True, 1.2, 1.5),
    "unpad": Target("Unpad + pad, vs transformers", "vs transformers", True, 1.2, 2.0),
    "unpad syncs": Target("Unpad + pad, syncs", "syncs", False, 1, 1),
    "moe": Target("MoE gather + combine, vs the sort-based path", "vs sort-based", True, 1.5, 2.0),
    "moe syncs": Target("MoE gather + combine, syncs", "syncs", False, 0, 0),
    "host": Target("Host time for one id, over `F.embedding`", "time over stock", False, 2.5, 1.5),
    "training": Target("A patched training step", "safeops adds", False, 0.01, 0.01),
    "training account": Target("A patched training step, guarded calls alone", "added to the step", False, 0.01, 0.01),
    "decode": Target("Patched decode", "safeops adds", False, 0.02, 0.02),
    "decode account": Target("Patched decode, guarded calls alone", "added to the step", False, 0.02, 0.02),
    "memory": Target("Peak memory of a patched step", "safeops adds", False, 0.01, 0.01),
}


def standings(rows: Iterable[Row], on_gpu: bool) -> list[list[str]]:
    """For each target: the work, the bound, the worst case's figure, and the verdict."""
    rows, lines = list(rows), []
    for key, target in TARGETS.items():
        if (bound := target.bound(on_gpu)) is not None:
            judged = [(row.case, row.figures[target.column]) for row in rows if key in row.targets]
            lines.append([target.work, *(_judge(target, bound, judged) if judged else ["", "", "not measured"])])
    return lines


def _judge(target: Target, bound: float, judged: list[tuple[str, Figure]]) -> list[str]:
    case, worst = max(judged, key=lambda pair: target.shortfall(pair[1].value, bound))
    figures, count = [figure for _, figure in judged], len(judged)
    missed = [figure for figure in figures if target.shortfall(figure.value, bound) > 0]
    if missed:
        verdict = f"**missed** by {_gap(worst, bound)}" + f", in {len(missed)} of {count} cases" * (count > 1)
        unsure = all(_straddles(figure, bound) for figure in missed)
    else:
        verdict = "met" + f" in all {count} cases" * (count > 1)
        unsure = any(_straddles(figure, bound) for figure in figures)
    wanted = f"{'at least' if target.at_least else 'at most'} {show(bound, worst.unit)}"
    return [wanted, f"{worst}: {case}", verdict + "; within the noise" * unsure]


def _straddles(figure: Figure, bound: float) -> bool:
    return figure.low is not None and figure.high is not None and figure.low < bound < figure.high


def _gap(figure: Figure, bound: float) -> str:
    gap = abs(figure.value - bound)
    if figure.unit == "ratio":
        return f"{gap / bound:.1%}"
    return f"{gap * 100:.2f} points" if figure.unit == "added share" else f"{gap:.0f}"
