"""Picks the command. Only the chosen one is loaded, and it imports torch, if at all, inside its `main`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from safeops import __version__

_COMMANDS = {
    "run": "Protect a script or a launcher, and every Python process that it starts.",
    "explain": "Say what a crash log means, or summarize a safeops fault log.",
    "scan": "Find the rows of a dataset that would fault in a model.",
    "doctor": "Check this machine: versions, kernels, cards and a live self-test.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="safeops",
        description="A bad index on the GPU becomes an ordinary Python exception instead of a device-side assert.",
        epilog="`safeops COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=f"safeops {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    parsers = {
        name: commands.add_parser(
            name, help=summary, description=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        for name, summary in _COMMANDS.items()
    }
    name = arguments[0] if arguments else ""
    if name not in parsers:
        parser.parse_args(arguments[:1] or ["--help"])  # Prints the help, the version or an error, and exits.
    command = import_module(f"safeops.cli.{name}")
    command.add_arguments(parsers[name])
    options = parsers[name].parse_args(arguments[1:])
    try:
        status: int = command.main(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
