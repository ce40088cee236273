"""The metrics in Prometheus's text format, and the textfile for node_exporter."""

import os
import stat

import pytest

from saltext.hotpath._monitoring import metrics, report
from tests.support.daemons import Minion
from tests.support.monitoring import samples


@pytest.fixture
def opts(scratch):
    return Minion(scratch / "minion").opts


@pytest.mark.parametrize(
    ("name", "read_back"),
    [
        *((name, name) for name in ['a"b', "a\\", "a\\nb", "a\nb", '"} 1\nfake{x="', "é,={}#", ""]),
        ("a\rb\x1b[2J", r"a\u000db\u001b[2J"),
        ("a\u2028\udcff", r"a\u2028\udcff"),
    ],
)
def test_any_name_stays_one_label(opts, name, read_back):
    status = {**report.status(opts), "beacons": {name: {"backlog": 7}}}
    text = metrics.render(status, name)
    assert text.encode().decode().splitlines() == text.split("\n")[:-1]
    (sample,) = samples(text)["hotpath_beacon_backlog_events"]
    assert sample.labels == {"daemon": "minion", "id": read_back, "beacon": read_back}
    assert sample.value == 7


def test_the_textfile_is_replaced_atomically_and_is_world_readable(opts, tmp_path):
    path = tmp_path / "salt.prom"
    path.write_text("old")
    umask = os.umask(0o077)
    try:
        with path.open() as being_read:
            metrics.export(opts, str(path))
            assert being_read.read() == "old"
    finally:
        os.umask(umask)
    assert path.read_text() == metrics.export(opts, None)
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("textfile", "cause"),
    [
        ("relative.prom", "full path"),
        (True, "full path"),
        ("{}/notes.txt", r"ends in \.prom"),
        ("{}/missing/a.prom", "No such file"),
        ("{}/folder.prom", "Is a directory"),
    ],
)
def test_a_bad_textfile_is_refused_with_the_cause(opts, tmp_path, textfile, cause):
    (tmp_path / "folder.prom").mkdir()
    with pytest.raises(metrics.TextfileError, match=cause):
        metrics.export(opts, textfile if textfile is True else textfile.format(tmp_path))
    assert os.listdir(tmp_path) == ["folder.prom"]


@pytest.mark.parametrize(
    ("beacon", "healthy"),
    [
        ({"invalid": None, "error": None, "missing_paths": ["/a", "/b"]}, 1),
        ({"invalid": "modfy is not a mask"}, 0),
        ({"skipped_paths": {"/a": "is relative"}}, 0),
        ({"error": "KeyError", "enabled": False}, 1),
    ],
)
def test_a_beacons_health(opts, beacon, healthy):
    found = samples(metrics.render({**report.status(opts), "beacons": {"b": beacon}}, "any"))
    assert found["hotpath_beacon_healthy"][0].value == healthy
    missing = [sample.value for sample in found.get("hotpath_beacon_missing_paths", ())]
    assert missing == [2] * ("missing_paths" in beacon)


def test_a_broker_of_an_earlier_release_has_no_series_by_command(opts):
    broker = {"state": "running", "pid": 7, "queued": 3}
    found = samples(metrics.render({**report.status(opts), "broker": broker}, "any"))
    names = {name for name in found if name.startswith("hotpath_broker_")}
    assert names == {"hotpath_broker_up", "hotpath_broker_queued_requests"}
