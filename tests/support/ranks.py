"""Tests that run on every rank of a real gloo job. All those of one file share one launch."""

import datetime
import functools
import gc
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch.distributed as dist

_SECONDS = 400
_SECONDS_IN_A_COLLECTIVE = 90


class Job:
    def __init__(self, file, size=2, **environment):
        self._file, self._size, self._environment = file, size, environment
        self.scenarios = {}

    def test(self, *variants):
        """Decorates `scenario(rank, folder, *variant)`. The folder is shared by the ranks."""

        def register(scenario):
            names = [f"{scenario.__name__}{list(variant)}" for variant in variants or [()]]
            self.scenarios |= {name: (scenario, one) for name, one in zip(names, variants or [()], strict=True)}

            def test():
                results, output = self._launched
                for name in names:
                    outcomes = [result.get(name, "did not finish") for result in results]
                    assert outcomes == ["passed"] * self._size, "\n".join([name, *outcomes, output[-1000:]])

            return test

        return register

    @functools.cached_property
    def _launched(self):
        with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+") as output:
            processes = [self._start(rank, folder, output) for rank in range(self._size)]
            deadline = time.monotonic() + _SECONDS
            try:
                while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
                    time.sleep(0.1)
            finally:
                for process in processes:
                    process.kill()
                    process.wait()
            files = [Path(folder, f"{rank}.json") for rank in range(self._size)]
            output.seek(0)
            return [json.loads(file.read_text()) if file.exists() else {} for file in files], output.read()

    def _start(self, rank, folder, output):
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self._size, "LOCAL_WORLD_SIZE": self._size}
        local = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        changes = place | local | self._environment | {"PYTHONPATH": path}
        environment = os.environ | {name: str(value) for name, value in changes.items()}
        command = [sys.executable, "-m", "support.ranks", self._file, folder]
        return subprocess.Popen(command, env=environment, stdout=output, stderr=output)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _main(file, folder):
    rank, results = int(os.environ["RANK"]), {}
    scenarios = runpy.run_path(file)["job"].scenarios
    timeout = datetime.timedelta(seconds=_SECONDS_IN_A_COLLECTIVE)
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    warnings.filterwarnings("ignore", "safeops")
    gc.freeze()  # So that the collection after each scenario is quick.
    for number, (name, (scenario, variant)) in enumerate(scenarios.items()):
        try:
            scenario(rank, Path(folder, str(number)), *variant)
            gc.collect()
            assert set(gathered(name)) == {name}
            results[name] = "passed"
        except BaseException:
            results[name] = traceback.format_exc()
            break  # The ranks' collectives may no longer pair up.
        finally:
            Path(folder, f"{rank}.json").write_text(json.dumps(results))
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
