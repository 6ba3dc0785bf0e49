import json
import math
import multiprocessing

import pytest
import torch

import safeops
from support.tensors import caught


def fault(value=9):
    return caught(lambda: safeops.checked_index(torch.tensor([0, value]), 3))


def entries(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_each_fault_is_one_versioned_line(tmp_path, patched, timing):
    path = tmp_path / "new folder" / "faults.jsonl"
    with safeops.configure(log=path):
        error = fault()
        caught(lambda: torch.bernoulli(torch.tensor([math.nan])), safeops.InvalidValueError)
        with safeops.configure(on_fault="skip"), pytest.warns(RuntimeWarning):
            caught(lambda: safeops.checked_index(torch.tensor([5]), 3).item())
    first, second, third = entries(path)
    assert (first["version"], first["action"], first["error"]) == (1, "raised", "IndexOutOfRangeError")
    assert (first["value"], first["position"], first["fix"]) == (9, [1], error.fix)
    assert (second["value"], third["action"]) == ("nan", "warned")


def test_many_processes_share_one_path(tmp_path):
    path = tmp_path / "faults.jsonl"
    with safeops.configure(log=path):
        fault(3)
        fork = multiprocessing.get_context("fork")
        writers = [fork.Process(target=lambda at=at: [fault(at + n) for n in range(50)]) for at in range(4, 204, 50)]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
    assert sorted(entry["value"] for entry in entries(path)) == list(range(3, 204))


def test_half_a_line_does_not_spoil_the_next(tmp_path):
    path = tmp_path / "faults.jsonl"
    path.write_text('{"version": 1, "op')
    with safeops.configure(log=path):
        fault()
    assert json.loads(path.read_text().splitlines()[1])["value"] == 9


@pytest.mark.parametrize("path", ["/dev/full", "/dev/null/faults.jsonl", "/", "no\0name"])
def test_a_log_that_cannot_be_written_is_mentioned_once(path, capsys):
    with safeops.configure(log=path):
        assert [fault().value, fault().value] == [9, 9]
    assert capsys.readouterr().err.count("cannot write the fault log") == 1
