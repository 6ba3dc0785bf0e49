"""Runs each case of cases/*.cpp in a process of its own."""

import re
from pathlib import Path

import pytest
from emulator.builds import HERE, build_cases, needs_emulator, run_case

pytestmark = needs_emulator

CASES = [
    name for path in sorted(HERE.glob("cases/*.cpp")) for name in re.findall(r"^CASE\((\w+)", path.read_text(), re.M)
]


@pytest.fixture(scope="module")
def program() -> Path:
    return build_cases()


@pytest.mark.parametrize("name", CASES)
def test_case_passes_under_sanitizers(program: Path, name: str) -> None:
    done = run_case(program, name)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
