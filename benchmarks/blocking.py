"""Stock under CUDA_LAUNCH_BLOCKING=1. CUDA reads that at start-up, so it takes a process of its own.

The process times one step for each line that it is sent, and so takes its turn in the rounds like any contender.
"""

import atexit
import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.bench import Bench
from benchmarks.harness import wall_seconds
from benchmarks.models import Plan, Step

_ANSWER = "seconds "


@functools.cache
def _process() -> "subprocess.Popen[str]":
    process = subprocess.Popen(
        [sys.executable, "-m", "benchmarks.blocking"],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "CUDA_LAUNCH_BLOCKING": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(process.communicate)
    return process


def blocking_seconds(bench: Bench, plan: Plan) -> float:
    process = _process()
    print(json.dumps([str(bench.device), dataclasses.asdict(plan)]), file=process.stdin, flush=True)
    for line in process.stdout or ():
        if line.startswith(_ANSWER):
            return float(line.removeprefix(_ANSWER))
    raise RuntimeError(f"the process under CUDA_LAUNCH_BLOCKING=1 ended with status {process.wait()}")


@functools.lru_cache(maxsize=1)
def _warm_step(bench: Bench, plan: Plan) -> Step:
    if bench.on_gpu:
        torch.cuda.set_device(bench.device)
    step = Step(bench, plan)
    step()
    return step


def _serve() -> None:
    for line in sys.stdin:
        device, fields = json.loads(line)
        bench = Bench(torch.device(device))
        print(f"{_ANSWER}{wall_seconds(bench, _warm_step(bench, Plan(**fields)))}", flush=True)


if __name__ == "__main__":
    _serve()
