"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

TESTS = Path(__file__).parents[1]


def run_python(source, *, status=0, timeout=300):
    """Returns the finished process, having checked its exit status. The script can import `support`."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(textwrap.dedent(source))
        environment = os.environ | {"PYTHONPATH": path}
        done = subprocess.run(
            [sys.executable, script], capture_output=True, text=True, env=environment, timeout=timeout
        )
    assert done.returncode == status, done.stdout + done.stderr
    return done
