import gzip
import json
import os
import subprocess
import sys

import pytest

from safeops.cli.main import main
from support.crash_logs import assertion, traceback

LOG = assertion() + traceback("größe = x.sum()")


def test_a_gzipped_pipe_is_explained_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "safeops", "explain", "--json"]
    done = subprocess.run(command, input=gzip.compress(LOG.encode()), capture_output=True, check=True)
    answer = json.loads(done.stdout)
    assert (answer["kind"], answer["ops"][0], answer["rank"]) == ("device_assert", "embedding", None)
    assert b"torch" not in done.stderr


def test_a_terminal_without_unicode_gets_escapes():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-m", "safeops", "explain", "-"]
    assert rb"gr\xf6\xdfe" in subprocess.check_output(command, input=LOG.encode(), env=environment)


def test_a_file_is_explained_in_words(tmp_path, capsys):
    (tmp_path / "job.out").write_text(LOG, encoding="utf-16")
    assert main(["explain", str(tmp_path / "job.out")]) == 0
    assert "indexSelectLargeIndex in Indexing.cu:1422" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "reason"), [("absent.log", "No such file"), ("", "Is a directory")])
def test_an_unreadable_log_is_named(name, reason, tmp_path, capsys):
    assert main(["explain", str(tmp_path / name)]) == 2
    assert f"cannot read {tmp_path / name}: {reason}" in capsys.readouterr().err
