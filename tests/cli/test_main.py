import subprocess
import sys

import pytest

import safeops
from safeops.cli.main import main

COMMANDS = ("run", "explain", "scan", "doctor")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_needs_no_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "safeops", command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert f"usage: safeops {command}" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [([], 0, COMMANDS), (["--version"], 0, [safeops.__version__]), (["train.py"], 2, ["invalid choice", "run"])],
)
def test_without_a_command_it_says_what_there_is(arguments, status, words, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    output = "".join(capsys.readouterr())
    assert stopped.value.code == status
    assert all(word in output for word in words)
