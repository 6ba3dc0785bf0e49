"""The Python tests of the ops, with the CUDA kernels under them in place of their CPU twins."""

from emulator.builds import needs_emulator, run_pytest

pytestmark = needs_emulator


def test_the_ops_pass_their_tests_and_keep_their_costs_on_the_cuda_kernels() -> None:
    done = run_pytest("tests/emulator/costs.py", "tests/ops", "-m", "not heavy and not compiles")
    assert done.returncode == 0, f"{done.stdout[-20_000:]}\n{done.stderr[-20_000:]}"
