"""A machine's results, as one JSON file."""

import dataclasses
import datetime
import json
import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import safeops
from benchmarks.bench import Bench
from benchmarks.figures import Figure, Row

FOLDER = Path(__file__).parent / "results"


@dataclass
class Results:
    hardware: dict[str, Any]
    size: str
    suites: dict[str, dict[str, Any]] = field(default_factory=dict)  # Each has its own date and versions.

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            return cls(**json.loads(path.read_text()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold benchmark results: {error}") from error

    @classmethod
    def resume(cls, bench: Bench, folder: Path) -> "Results":
        """With the suites that this machine has run before at this size."""
        results = cls(_hardware(bench), bench.size)
        if results.path(folder).exists():
            results.suites = cls.read(results.path(folder)).suites
        return results

    @property
    def on_gpu(self) -> bool:
        return bool(self.hardware["device"] == "cuda")

    @property
    def title(self) -> str:
        return str(self.hardware["name"]) + f", {self.size} run" * (self.size != "full")

    def path(self, folder: Path) -> Path:
        return folder / f"{'-'.join(re.findall('[a-z0-9]+', self.title.lower()))}.json"

    def record(self, suite: str, rows: Iterable[Row], seconds: float) -> None:
        self.suites[suite] = {
            "date": datetime.date.today().isoformat(),
            "versions": _versions(),
            "load_average": round(os.getloadavg()[0], 1),
            "seconds": round(seconds, 1),
            "rows": [dataclasses.asdict(row, dict_factory=_compact) for row in rows],
        }

    def rows(self) -> list[Row]:
        return [
            Row(**{**row, "figures": {name: Figure(**figure) for name, figure in row["figures"].items()}})
            for suite in self.suites.values()
            for row in suite["rows"]
        ]

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        text = json.dumps(dataclasses.asdict(self), indent=1)
        # A figure to a line keeps a diff readable.
        self.path(folder).write_text(re.sub(r"\{[^{}]*\}", lambda inner: " ".join(inner[0].split()), text) + "\n")


def _compact(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: float(f"{one:.5g}") if isinstance(one, float) else one for name, one in fields if one is not None}


def _hardware(bench: Bench) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE) if info.exists() else None
    cpu, threads = model[1] if model else platform.machine(), torch.get_num_threads()
    name = torch.cuda.get_device_name(bench.device) if bench.on_gpu else f"{cpu}, {threads} thread{'s' * (threads > 1)}"
    return {
        "name": name,
        "device": bench.device.type,
        "dtype": str(bench.dtype).removeprefix("torch."),
        "cpu": cpu,
        "threads": threads,
        "host_memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
    }


def _versions() -> dict[str, str]:
    versions = {"safeops": safeops.__version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda:
        versions["CUDA"] = torch.version.cuda
    for package in ("transformers", "datasets"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
