import sys

import pytest
import torch

import safeops
from safeops.cli.doctor import card_support
from safeops.cli.main import main


def test_a_working_install_passes_and_every_op_is_tested(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    not_ops = {"check", "configure", "patch_transformers", "scan", "scope"}
    assert all(name in report for name in safeops.__all__ if name.islower() and name not in not_ops)
    assert torch.__version__ in report


def test_the_self_tests_faults_stay_out_of_the_users_log(tmp_path):
    with safeops.configure(log=tmp_path / "faults.jsonl"):
        assert main(["doctor"]) == 0
    assert not list(tmp_path.iterdir())


def test_a_wrong_result_fails_under_the_ops_name(capsys, monkeypatch):
    real = safeops.embedding
    monkeypatch.setattr(safeops, "embedding", lambda ids, table: real(ids.flip(0), table))
    assert main(["doctor"]) == 1
    assert "embedding: differs from stock" in capsys.readouterr().out


def test_a_fault_that_goes_unreported_fails(capsys, monkeypatch):
    monkeypatch.setattr(safeops, "index_first_axis", lambda table, ids: table[ids % len(table)])
    assert main(["doctor"]) == 1
    assert "index_first_axis: the bad index 1000 was not reported" in capsys.readouterr().out


def test_a_native_module_that_does_not_load_is_a_finding(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "safeops._native", None)
    assert main(["doctor"]) == 1
    assert "reinstall" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("built", "card", "state", "words"),
    [
        ("75,80,86,90", (8, 6), "ok", "sm_86"),
        ("75,80,86,90", (8, 9), "ok", "sm_86"),
        ("75,80,86,90", (12, 0), "note", "PTX for sm_90"),
        ("75,80,86,90", (7, 0), "FAILED", "SAFEOPS_BUILD_ARCHITECTURES=70"),
        ("80,120", (9, 0), "FAILED", "SAFEOPS_BUILD_ARCHITECTURES=90"),
        ("", (9, 0), "FAILED", "nvcc"),
    ],
)
def test_a_card_is_matched_with_the_kernels_that_it_can_run(built, card, state, words):
    finding = card_support(built, *card)
    assert finding.state == state
    assert words in finding.text
