"""The inotify beacon's options ``details`` and ``checksum``, and what stock does with them."""

import hashlib
import os
import time
from pathlib import Path

import pytest
import salt.payload

from saltext.hotpath._beacons import registry
from saltext.hotpath._beacons.inotify import InotifyBeacon
from saltext.hotpath._monitoring.rollback import beacons as rollback
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

ALL_OPTIONS = {"details": True, "checksum": "sha256", "catch_up": True}
CHECKSUM_LIMIT = 64 * 1024 * 1024


def beacon(path, mask, *settings, **options):
    return [{"files": {str(path): {"mask": mask, **options}}}, *settings]


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def start(ticker, scratch):
    """Starts beacons, and returns a function that returns the data of their events so far."""

    def start(config, **others):
        markers = scratch / "markers"
        markers.mkdir()
        # A beacon's events keep their order, so a marker's event comes after all earlier ones.
        config[0]["files"][str(markers)] = {"mask": ["create"], "checksum": False}
        minion = ticker({"inotify": config, **others})
        minion.tick()

        def events():
            marker, seen = markers / str(len(os.listdir(markers))), []
            # This tick scans any replaced path, whose events would otherwise follow the marker's.
            seen += [event["data"] for event in minion.tick()]
            os.mknod(marker)

            def has_seen_marker():
                batch = minion.tick()
                assert len(salt.payload.dumps({"beacons": batch})) <= 128 * 1024
                seen.extend(event["data"] for event in batch)
                return any(data["path"] == str(marker) for data in seen)

            wait_for(has_seen_marker, "the marker's event", interval=0.01)
            return [data for data in seen if data["path"] != str(marker)]

        return events

    return start


@pytest.mark.parametrize("place", ["beside files", "under the path"])
def test_an_event_says_when_and_what(start, watched, place):
    options = {"details": True, "checksum": "sha256"}
    settings, options = ([options], {}) if place == "beside files" else ([], options)
    events = start(beacon(watched, ["attrib", "delete"], *settings, **options))
    file, before = watched / "f", time.time()
    file.write_text("secret")
    file.chmod(0o2640)
    (event,) = events()
    assert before <= event.pop("time") <= time.time()
    assert event == {
        "id": event["id"],
        "path": str(file),
        "change": "IN_ATTRIB",
        "size": 6,
        "mode": "2640",
        "uid": file.stat().st_uid,
        "gid": file.stat().st_gid,
        "sha256": sha256(b"secret"),
    }
    file.unlink()
    file.write_text("another file")
    assert [set(data) for data in events()] == [{"id", "path", "change", "time"}]


def test_a_path_overrides_the_beacons_options_and_each_option_stands_alone(start, watched):
    own = {"plain": {"details": "no"}, "sum": {"details": False, "checksum": "SHA256"}, "all": {}}
    files = {str(watched / name): {"mask": ["modify"], **own[name]} for name in own}
    for name in own:
        (watched / name).touch()
    events = start([{"files": files}, {"details": "True"}])
    for name in own:
        os.truncate(watched / name, 1)
    assert [set(data) - {"id", "path", "change"} for data in events()] == [
        set(),
        {"sha256"},
        {"time", "size", "mode", "uid", "gid"},
    ]


def test_a_rename_names_its_source_if_that_is_watched(start, watched, scratch):
    for folder in (watched / "sub", scratch / "out"):
        folder.mkdir()
        (folder / "f").touch()
    events = start(beacon(watched, ["moved_to"], recurse=True, details=True))
    (watched / "sub" / "f").rename(watched / "g")
    (watched / "sub").rename(watched / "dir")
    (scratch / "out" / "f").rename(watched / "h")
    sources = [data.get("moved_from") for data in events()]
    assert sources == [str(watched / "sub" / "f"), str(watched / "sub"), None]


@pytest.mark.parametrize("configured", [".", "conf"])
def test_a_save_by_rename_has_the_source_and_the_new_content(start, watched, configured):
    (watched / "conf").write_text("old")
    (watched / "draft").write_text("new")
    events = start(beacon(watched / configured, ["modify"], details=True, checksum="sha256"))
    (watched / "draft").rename(watched / "conf")
    (event,) = (data for data in events() if data["change"] == "IN_MODIFY")
    assert (event["moved_from"], event["sha256"]) == (str(watched / "draft"), sha256(b"new"))


def test_only_regular_files_within_the_limit_have_a_checksum(start, watched, scratch):
    events = start(beacon(watched, ["moved_to"], checksum="sha256"))
    staged = scratch / "staged"
    staged.mkdir()
    os.mkfifo(staged / "pipe")
    (staged / "dir").mkdir()
    (staged / "link").symlink_to("/dev/zero")
    sizes = {"empty": 0, "fits": 1_000_000, "too-large": CHECKSUM_LIMIT + 1}
    for name, size in sizes.items():
        (staged / name).touch()
        os.truncate(staged / name, size)
    os.utime(staged / "fits", (1, 1))
    names = sorted(os.listdir(staged))
    for name in names:
        (staged / name).rename(watched / name)
    found = {Path(data["path"]).name: data.get("sha256") for data in events()}
    assert list(found) == names
    checksums = {"empty": sha256(b""), "fits": sha256(bytes(sizes["fits"]))}
    assert found == {**dict.fromkeys(names), **checksums}
    assert (watched / "fits").stat().st_atime == 1


def test_reading_for_a_checksum_causes_no_event_in_any_beacon(start, watched):
    file = watched / "f"
    file.write_text("x")
    other = beacon(file, ["all_events"], {"beacon_module": "inotify"})
    events = start(beacon(watched, ["all_events"], checksum="sha256"), other=other)
    os.truncate(file, 100_000)
    seen = events() + events()
    assert [data["change"] for data in seen] == ["IN_MODIFY"] * 2
    assert {data.get("sha256") for data in seen} == {None, sha256(file.read_bytes())}
    assert "IN_OPEN" in [data["change"] for data in events()]


def test_a_coalesced_event_has_the_last_content(ticker, watched):
    options = {"details": True, "checksum": "sha256", "coalesce": True}
    minion = ticker({"inotify": beacon(watched, ["close_write"], **options)})
    minion.tick()
    minion.opts["beacons"]["inotify"].append({"enabled": False})
    for content in ("first", "the last"):
        for name in "ab":
            (watched / name).write_text(content)
            assert minion.tick() == []
    (watched / "marker").write_text("the last")
    running = registry.for_minion(minion.opts).running["inotify"]
    wait_for(lambda: running.describe()["backlog"] == 3, "the checksums")
    minion.opts["beacons"]["inotify"].pop()
    found = [(event["data"]["size"], event["data"]["sha256"]) for event in minion.tick()]
    assert found == [(8, sha256(b"the last"))] * 3


def test_a_burst_keeps_its_order_and_fits_the_batches(start, watched):
    events = start(beacon(watched, ["close_write"], details=True, checksum="sha256"))
    names = [str(number) for number in range(1500)]
    for name in names:
        (watched / name).write_text(name)
    found = [(Path(data["path"]).name, data["sha256"]) for data in events()]
    assert found == [(name, sha256(name.encode())) for name in names]


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ({"checksum": "md5"}, "checksum set to 'md5', but the only checksum is sha256"),
        ({"details": "all"}, "details set to 'all', which is neither true nor false"),
        ({"catch_up": [1]}, "catch_up set to [1], which is neither true nor false"),
    ],
)
def test_a_meaningless_value_is_refused_with_the_reason(option, reason):
    for config in (beacon("/w", [], option), beacon("/w", [], **option)):
        is_valid, message = InotifyBeacon.validate(config)
        assert not is_valid
        assert reason in message


@pytest.mark.parametrize("name", ["catchup", "catch-up", "Details", "checksums"])
def test_a_misspelt_option_beside_files_is_logged(name, caplog):
    assert InotifyBeacon.validate(beacon("/w", [], {name: True}, ALL_OPTIONS))[0]
    assert caplog.text.count("unknown option") == caplog.text.count(f"option {name!r}") == 1


def test_stock_ignores_the_options_in_both_places(ticker, watched):
    settings = [{name: value} for name, value in ALL_OPTIONS.items()]
    config = {"inotify": beacon(watched, ["create"], *settings, **ALL_OPTIONS)}
    assert list(rollback.findings(config, "the config")) == []
    stock = ticker(config, hotpath=False)
    stock.tick()
    os.mknod(watched / "f")
    expected = {"id": stock.opts["id"], "path": str(watched / "f"), "change": "IN_CREATE"}
    assert [event["data"] for event in stock.tick()] == [expected]
    stock.salt.beacons["inotify.close"]([{"_beacon_name": "inotify"}])
