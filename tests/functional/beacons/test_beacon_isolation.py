"""A beacon that fails costs no other beacon an event."""

import pytest
import salt.payload

from saltext.hotpath._beacons import supervisor

FAULTS = {
    "validate raises": "def validate(config): 1 / 0\ndef beacon(config): return [{}]",
    "validate exits": "def validate(config): raise SystemExit(1)\ndef beacon(config): return [{}]",
    "validate returns one value": "def validate(config): return True\ndef beacon(config): pass",
    "beacon raises": "def beacon(config): 1 / 0",
    "beacon raises with no message": "def beacon(config): raise RuntimeError",
    "beacon returns None": "def beacon(config): pass",
    "beacon returns a mapping": "def beacon(config): return {'a': 1}",
    "beacon returns numbers": "def beacon(config): return [1]",
    "a generator raises": "def beacon(config): yield 1 / 0",
    "a tag is a number": "def beacon(config): return [{'tag': 1}]",
    "data is an object": "def beacon(config): return [{'a': object()}]",
    "data has a surrogate": "def beacon(config): return [{'a': '\\udcff'}]",
    "data has a tuple as a key": "def beacon(config): return [{(1, 2): 3}]",
}


@pytest.fixture
def beside(ticker, watched, scratch):
    """Makes a minion that has the beacon `bad` between two of ours."""

    def make(source, items=None, **config):
        (scratch / "own").mkdir()
        (scratch / "own" / "bad.py").write_text(source)
        ours = [{"beacon_module": "hotpath_inotify"}, {"files": {str(watched): {"mask": "create"}}}]
        beacons = {"first": ours, "bad": items or [], "last": ours}
        return ticker(beacons, beacons_dirs=[str(scratch / "own")], **config)

    return make


def assert_others_deliver(minion, watched):
    minion.tick()
    for name in "ab":
        (watched / name).touch()
        events = minion.tick()
        salt.payload.loads(salt.payload.dumps(events))
        senders = [event["tag"].split("/")[3] for event in events if "error" not in event]
        assert sorted(senders) == ["first", "last"]


def health(minion, name="bad"):
    return supervisor.for_minion(minion.opts)._beacons[name].describe()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_logged_once_and_costs_no_other(beside, watched, caplog, fault):
    minion = beside(FAULTS[fault])
    assert_others_deliver(minion, watched)
    assert health(minion)["errors"] == 3
    assert caplog.text.count("The beacon 'bad' fails") == 1


@pytest.mark.parametrize("items", [{"a": 1}, "text", ["text"], [{"interval": "often"}]])
def test_a_config_that_salt_cannot_read_is_invalid(beside, watched, items):
    minion = beside("def beacon(config): return [{}]", items)
    assert_others_deliver(minion, watched)
    assert "Configuration for" in health(minion)["invalid"]


@pytest.mark.parametrize("hotpath", [None, True])
def test_a_load_beacon_with_one_average(beside, watched, hotpath):
    items = [{"beacon_module": "load"}, {"averages": {"1m": [0.0, 2.0]}}]
    minion = beside("", items, hotpath=hotpath)
    assert_others_deliver(minion, watched)
    assert "KeyError: '5m'" in health(minion)["error"]


def test_a_close_that_raises(beside, watched, caplog):
    minion = beside("def beacon(config): return []\ndef close(config): 1 / 0")
    minion.tick()
    minion.opts["beacons"]["bad"] = [{"other": "config"}]
    assert_others_deliver(minion, watched)
    assert "close() raised ZeroDivisionError" in caplog.text


def test_only_the_event_that_cannot_be_sent_is_dropped(beside):
    minion = beside("def beacon(config): return [{'n': 1}, {'n': object()}, {'n': 3}]")
    assert [event["data"]["n"] for event in minion.tick()] == [1, 3]


def test_salts_error_event_stays_and_the_error_ends_with_a_good_call(beside, scratch):
    minion = beside(f"def beacon(config): open({str(scratch / 'needed')!r}).close(); return []")
    (event,) = minion.tick()
    assert "No such file" in event["error"]
    assert health(minion)["error"].startswith("beacon() raised FileNotFoundError")
    (scratch / "needed").touch()
    assert minion.tick() == []
    assert health(minion)["error"] is None


def test_a_signal_during_a_beacon_still_stops_the_minion(beside):
    minion = beside("def _handle_signals(): raise SystemExit\ndef beacon(c): _handle_signals()")
    with pytest.raises(SystemExit):
        minion.tick()


def test_a_bad_regex_of_a_log_beacon_is_a_fault(beside):
    items = [{"beacon_module": "log"}, {"file": __file__}, {"tags": {"oops": {"regex": "("}}}]
    minion = beside("", items)
    minion.tick()
    assert health(minion)["error"] == "its tag 'oops' has a bad regex"
