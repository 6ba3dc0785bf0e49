import dataclasses

import pytest

import safeops
from safeops.faults.settings import settings


def test_it_changes_only_what_it_is_given_and_a_block_puts_that_back(tmp_path):
    before = dataclasses.replace(settings)
    with safeops.configure(timing="deferred", log=tmp_path / "log"):
        with safeops.configure(max_skips=3, log=None):
            assert settings == dataclasses.replace(before, timing="deferred", max_skips=3)
        assert settings.log == str(tmp_path / "log")
    assert settings == before


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"on_fault": "ignore"}, ValueError),
        ({"timing": None}, ValueError),
        ({"max_skips": -1}, ValueError),
        ({"max_skips": 2.5}, TypeError),
        ({"log": 3}, TypeError),
        ({"log": ""}, ValueError),
        ({"group": 0}, TypeError),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(options, kind):
    before = dataclasses.replace(settings)
    with pytest.raises(kind, match=next(iter(options))):
        safeops.configure(**{"on_fault": "skip", **options})
    assert settings == before
