"""Salt's ``log``, ``wtmp`` and ``btmp`` beacons miss no entry, on real files."""

import builtins
import gzip
import os
import random
import shutil
from pathlib import Path

import pytest
import salt.beacons

from saltext.hotpath._beacons import registry
from saltext.hotpath._beacons.tail import Position, Tail
from tests.support.beacons import append, login_record

ANY_LINE = {"tags": {"line": {"regex": ".*"}}}


@pytest.fixture
def log(watched):
    (watched / "app.log").write_text("old\n")
    return watched / "app.log"


@pytest.fixture
def minion(ticker, log):
    """Has a ``log`` beacon that has started, and keeps its journal on disk."""
    made = ticker({"log": [{"file": str(log)}, ANY_LINE]})
    registry.for_minion(made.opts, is_durable=True)
    made.tick()
    return made


def field(minion, key):
    return [event["data"][key] for events in minion.drain() for event in events]


def lines(minion):
    return field(minion, "raw")


def restart(minion):
    registry.stop_all()
    minion.refresh()
    registry.for_minion(minion.opts, is_durable=True)


def rotate_by_rename(log):
    for number in (3, 2, 1):
        if Path(f"{log}.{number}").exists():
            os.rename(f"{log}.{number}", f"{log}.{number + 1}")
    os.rename(log, f"{log}.1")
    log.touch()


def rotate_by_copy(log):
    copy = shutil.copy(log, log.with_name("copy"))
    kept = log.rename(log.with_name("kept"))
    copy.rename(log)
    rotate_by_rename(log)
    kept.write_text("")
    kept.rename(log)


def test_the_events_are_the_same_as_from_stock(ticker, log):
    tags = {"tags": {"a": {"regex": "a.*"}, "any": {"regex": ".+"}, "bad": {"regex": "("}}}
    stock, ours = (ticker({"log": [{"file": str(log)}, tags]}, hotpath=on) for on in (False, True))
    stock.tick(), ours.tick()
    for text in ("apple\nbär\r\n\nant\n", ""):
        append(log, text)
        assert repr(ours.tick()) == repr(stock.tick()).replace(stock.opts["id"], ours.opts["id"])


def test_two_beacons_each_have_their_own_place(ticker, log, watched):
    files = {"a": log, "b": watched / "empty.log"}
    files["b"].touch()
    module = {"beacon_module": "log"}
    minion = ticker({name: [module, {"file": str(path)}, ANY_LINE] for name, path in files.items()})
    minion.tick()
    for name, path in files.items():
        append(path, f"{name}\n")
        minion.refresh()
    assert lines(minion) == ["a", "b"]


@pytest.mark.parametrize("is_down", [False, True])
@pytest.mark.parametrize("rotate", [rotate_by_rename, rotate_by_copy])
def test_no_line_is_missed_through_rotations(minion, log, rotate, is_down):
    for text in "ab":
        append(log, f"{text}\n")
        rotate(log)
    append(log, "c\n")
    if is_down:
        restart(minion)
    assert lines(minion) == ["a", "b", "c"]
    restart(minion)
    assert lines(minion) == []


def test_a_writer_that_still_has_the_old_file_is_followed(minion, log):
    rotate_by_rename(log)
    assert lines(minion) == []
    append(f"{log}.1", "late\n")
    append(log, "new\n")
    assert lines(minion) == ["late", "new"]


@pytest.mark.parametrize("is_compressed", [False, True])
def test_without_a_plain_copy_it_warns_and_reads_the_new_content(
    minion, log, caplog, is_compressed
):
    if is_compressed:
        Path(f"{log}.1.gz").write_bytes(gzip.compress(log.read_bytes()))
        log.unlink()
    log.write_text("longer than before\n")
    restart(minion)
    assert lines(minion) == ["longer than before"]
    assert caplog.text.count("was truncated") == 1


def test_a_line_that_is_written_in_two_steps_is_one_event(minion, log):
    append(log, "first ")
    assert minion.tick() == []
    append(log, b"half \xff\nno newline")
    assert [*lines(minion), *lines(minion)] == ["first half \\xff", "no newline"]


def test_a_log_that_is_created_later_is_read_from_its_start(ticker, watched):
    minion = ticker({"log": [{"file": str(watched / "late")}, ANY_LINE]})
    assert "No such file" in minion.tick()[0]["error"]
    append(watched / "late", "first\n")
    assert lines(minion) == ["first"]


def test_a_pipe_is_refused_and_blocks_nothing(ticker, watched):
    os.mkfifo(watched / "pipe")
    minion = ticker({"log": [{"file": str(watched / "pipe")}, ANY_LINE]})
    assert "not a regular file" in minion.tick()[0]["error"]


def test_a_long_backlog_is_read_in_steps_without_waiting_for_the_interval(ticker, log):
    minion = ticker({"log": [{"file": str(log)}, ANY_LINE, {"interval": 2}]})
    minion.tick()
    expected = [f"line {number:050}" for number in range(5000)]
    append(log, "\n".join([*expected, ""]))
    assert minion.tick() == []
    ticks = minion.drain()
    assert len(ticks) > 1
    assert [event["data"]["raw"] for events in ticks for event in events] == expected


def test_a_small_backlog_slows_the_reading_and_drops_no_line(ticker, log):
    minion = ticker({"log": [{"file": str(log)}, ANY_LINE]}, hotpath_beacon_backlog=10)
    registry.for_minion(minion.opts, is_durable=True)
    minion.tick()
    expected = [f"line {number:050}" for number in range(5000)]
    append(log, "\n".join([*expected, ""]))
    assert lines(minion) == expected


def test_a_removed_beacon_forgets_its_place(minion, log):
    beacons, minion.opts["beacons"] = minion.opts["beacons"], {}
    minion.tick()
    append(log, "unseen\n")
    minion.opts["beacons"] = beacons
    assert lines(minion) == []


def test_another_file_under_the_same_name_starts_at_its_end(minion, watched):
    (watched / "other").write_text("old\nolder\n")
    minion.opts["beacons"]["log"][0]["file"] = str(watched / "other")
    assert lines(minion) == []


@pytest.mark.parametrize("record_size", [None, 8])
@pytest.mark.parametrize("seed", range(10))
def test_random_writes_rotations_and_restarts(log, seed, record_size):
    chance, written, read = random.Random(seed), b"", b""
    log.write_text("")
    tail, rotations = Tail(str(log), record_size, None), 0
    for step in range(150):
        entries = b"".join(b"%04d-%02d\n" % (step, n) for n in range(chance.randrange(1, 40)))
        append(log, entries)
        written += entries
        if read and rotations < 3 and chance.random() < 0.2:
            chance.choice([rotate_by_rename, rotate_by_copy])(log)
            rotations += 1
        elif step == 0 or chance.random() < 0.4:
            read, rotations = read + b"".join(tail.chunks()), 0
            tail = Tail(str(log), record_size, Position(*tail.position))
    assert read + b"".join(tail.chunks()) == written


@pytest.mark.parametrize("name", ["wtmp", "btmp"])
def test_logins_arrive_through_a_refresh_a_rotation_and_a_restart(
    ticker, watched, name, monkeypatch
):
    """Salt 3008 ships neither beacon, so there this checks only that no event comes."""
    is_shipped = Path(salt.beacons.__path__[0], f"{name}.py").exists()
    file = watched / name
    file.touch()
    redirect(monkeypatch, f"/var/log/{name}", file)
    minion = ticker({name: []})
    registry.for_minion(minion.opts, is_durable=True)
    minion.tick()
    append(file, login_record("ann") + login_record("\udcff", "pts/1") + login_record("bob", "x"))
    minion.refresh()
    users = field(minion, "user")
    restart(minion)
    append(file, login_record("", kind=8))
    rotate_by_rename(file)
    append(file, login_record("eve") + login_record("half")[:100])
    users += field(minion, "user")
    # wtmp knows who logs out, though the record does not say.
    expected = ["ann", "bob", "ann" if name == "wtmp" else "", "eve"]
    assert users == (expected if is_shipped else [])


def redirect(monkeypatch, path, target):
    """Make Salt's module, whose path is a constant, name `target` instead."""
    execute = builtins.exec

    def execute_and_redirect(code, scope=None, *more):
        execute(code, scope, *more)
        for key in ("WTMP", "BTMP"):
            if scope and scope.get(key) == path:
                scope[key] = str(target)

    monkeypatch.setattr(builtins, "exec", execute_and_redirect)
