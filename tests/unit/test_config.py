"""The ``hotpath`` key and the numeric settings, as people type them."""

import logging

import pytest
import salt.utils.immutabletypes
import yaml

from saltext.hotpath import config
from tests.support.logs import warnings_of

TWO_PARTS = {"beacons", "git_locks"}


@pytest.mark.parametrize(
    ("typed", "parts"),
    [
        *[(typed, set(config.PARTS)) for typed in ["True", "yes", '"true"', "'On'", "1", "all"]],
        *[(typed, set()) for typed in ["", "false", '"no"', "0", "[]", "{}"]],
        ("[git_locks, beacons]", TWO_PARTS),
        ("{git-locks: yes, Beacons: 'true', codec: false}", TWO_PARTS),
        ("[git-locks, {beacons: true}]", TWO_PARTS),
        ("git_locks, beacons", TWO_PARTS),
        ("git-locks", {"git_locks"}),
    ],
)
def test_each_spelling_of_the_hotpath_key_is_understood(typed, parts):
    value = yaml.safe_load(typed)
    for form in (value, salt.utils.immutabletypes.freeze(value)):
        chosen = config.parse(form)
        assert (chosen.parts, chosen.faults) == (parts, ())


@pytest.mark.parametrize(
    ("value", "named", "parts"),
    [
        (["beacons", "git_lock\ns"], "'git_lock'", {"beacons"}),
        ({"beacons": "maybe", "codec": True}, "'maybe'", {"codec"}),
        ("ture", "'ture'", set()),
        (7, "7", set()),
    ],
)
def test_a_bad_entry_is_logged_once_and_the_rest_applies(caplog, value, named, parts):
    for _ in range(2):
        assert config.choice({"hotpath": value}).parts == parts
    (error,) = warnings_of(caplog, "saltext")
    assert ("saltext.hotpath", logging.ERROR, error) in caplog.record_tuples
    assert named in error
    assert ", ".join(config.PARTS) in error


@pytest.mark.parametrize("value", [1_000_000, "1000000", "1,000,000", " 1_000_000 "])
def test_a_number_as_people_type_it(value):
    assert config.whole_number({"size": value}, "size", 5, minimum=1) == 1_000_000


@pytest.mark.parametrize("value", [0, -3, 1.5, True, "1M", "1,5", 10**16])
def test_a_bad_number_is_named_and_the_default_applies(caplog, value):
    assert config.whole_number({"size": value}, "size", 5, minimum=1) == 5
    assert f"size is {value!r}" in caplog.text


def test_checking_the_config_reads_none_of_salts_own_values():
    read = set()

    class Options(dict):
        def __getitem__(self, key):
            read.add(key)
            return super().__getitem__(key)

    (error,) = config.faults(Options(master="salt", hotpath_git_timeot=1))
    assert "hotpath_git_timeout" in error
    assert read == {"hotpath_git_timeot"}
