"""Stock and custom beacons keep their state through refreshes, and lose it when they change."""

import os
import shutil
from pathlib import Path

import psutil
import pytest
import salt.beacons

from saltext.hotpath._beacons.private_module import PrivateModule
from tests.support.waiting import wait_for

#: Counts its calls in each place that a beacon has, and holds two files open.
COUNTER = """
import os
VERSION = {version}
CALLS = 0

class Held:
    def __init__(self, path): self.descriptor = os.open(path, os.O_RDONLY)
    def __del__(self, close=os.close): close(self.descriptor)

HELD = Held(__file__)

def __virtual__():
    __context__["loads"] = __context__.get("loads", 0) + 1
    return "counter"

def validate(config):
    return True, ""

def _note(config, what):
    with open(config[0]["notes"], "a") as notes:
        notes.write(f"{{what}} {{config[-1]['_beacon_name']}} v{{VERSION}} after {{CALLS}}\\n")

def beacon(config):
    global CALLS
    if not CALLS:
        _note(config, "start")
        __context__["file"] = Held(config[0]["notes"])
    CALLS += 1
    __context__["calls"] = __context__.get("calls", 0) + 1
    return [{{"counts": [CALLS, __context__["calls"], __context__["loads"]]}}]

def close(config):
    _note(config, "close")
"""


@pytest.fixture
def modules(scratch):
    (scratch / "own").mkdir()
    (scratch / "own" / "counter.py").write_text(COUNTER.format(version=1))
    return scratch / "own"


@pytest.fixture
def notes(scratch):
    return scratch / "notes"


@pytest.fixture
def counters(ticker, modules, notes):
    def make(*names, **config):
        beacons = {name: [{"notes": str(notes)}, {"beacon_module": "counter"}] for name in names}
        return ticker(beacons, beacons_dirs=[str(modules)], **config)

    return make


def counts(minion):
    return {event["tag"].split("/")[3]: event["data"]["counts"] for event in minion.tick()}


def open_files(folder):
    return [file.path for file in psutil.Process().open_files() if str(folder) in file.path]


@pytest.mark.parametrize(("hotpath", "expected"), [(False, [1, 1, 1]), (True, [4, 4, 1])])
def test_only_stock_forgets_at_a_refresh(counters, hotpath, expected):
    minion = counters("a", hotpath=hotpath)
    for _ in range(3):
        minion.tick()
        minion.refresh()
    assert counts(minion) == {"a": expected}


def test_refreshes_and_listing_the_modules_close_and_open_nothing(counters, notes, scratch):
    minion = counters("a")
    minion.tick()
    held = open_files(scratch)
    for _ in range(20):
        minion.refresh()
        minion.tick()
    assert open_files(scratch) == held
    assert "counter.beacon" in list(minion.salt.beacons)
    assert counts(minion) == {"a": [22, 22, 1]}
    assert notes.read_text() == "start a v1 after 0\n"


def test_a_changed_config_starts_that_beacon_alone_afresh(counters, notes):
    minion = counters("a", "b")
    minion.tick()
    minion.opts["beacons"]["a"].append({"new": "option"})
    assert counts(minion) == {"a": [1, 1, 1], "b": [2, 2, 1]}
    assert notes.read_text().splitlines()[2:] == ["close a v1 after 1", "start a v1 after 0"]


def test_disabling_and_enabling_is_no_change(counters):
    minion = counters("a")
    minion.tick()
    minion.opts["beacons"]["a"].append({"enabled": False})
    assert counts(minion) == {}
    minion.refresh()
    minion.opts["beacons"]["a"][-1]["enabled"] = True
    assert [counts(minion), counts(minion)] == [{"a": [2, 2, 1]}, {"a": [3, 3, 1]}]


def test_the_pillars_beacons_go_on_while_it_fails_to_render(counters, watched):
    minion = counters("a", "hidden")
    files = [{"files": {str(watched): {"mask": "create"}}}]
    minion.opts["pillar"] = {"beacons": {"a": minion.opts["beacons"].pop("a"), "inotify": files}}
    minion.tick()
    minion.opts["pillar"] = {"_errors": ["Rendering SLS 'beacons' failed"]}
    minion.refresh()
    (watched / "file").touch()
    data = {event["tag"].split("/")[3]: event["data"] for event in minion.tick()}
    assert set(data) == {"a", "inotify"}
    assert (data["a"]["counts"], data["inotify"]["change"]) == ([2, 2, 1], "IN_CREATE")
    minion.opts["pillar"] = {}
    assert counts(minion) == {"hidden": [1, 1, 1]}


def test_a_removed_beacon_is_closed_once_and_holds_nothing(counters, notes, scratch):
    minion = counters("a")
    minion.tick()
    assert len(open_files(scratch)) == 2
    minion.opts["beacons"] = {}
    minion.tick()
    assert open_files(scratch) == []
    assert notes.read_text().splitlines() == ["start a v1 after 0", "close a v1 after 1"]


@pytest.mark.parametrize(
    ("file", "version", "restarts"),
    [("counter.py", 22, True), ("counter.py", 1, False), ("counter_too.py", 22, False)],
)
def test_only_other_code_starts_it_afresh(counters, modules, notes, file, version, restarts):
    minion = counters("a")
    minion.tick()
    (modules / file).write_text(COUNTER.format(version=version))
    minion.refresh()
    assert counts(minion) == {"a": [1, 1, 1] if restarts else [2, 2, 1]}
    expected = ["close a v1 after 1", "start a v22 after 0"] if restarts else []
    assert notes.read_text().splitlines()[1:] == expected


def test_a_new_module_that_claims_a_stock_name_takes_over(ticker, modules):
    minion = ticker({"log": [{"file": __file__}]}, beacons_dirs=[str(modules)])
    assert minion.tick() == []
    (modules / "my_log.py").write_text(
        "def __virtual__(): return 'log'\ndef beacon(config): return [{'own': True}]"
    )
    minion.refresh()
    assert [event["data"]["own"] for event in minion.tick()] == [True]


def test_a_module_that_arrives_later_runs_without_a_refresh(ticker, modules):
    minion = ticker({"late": []}, beacons_dirs=[str(modules)])
    assert minion.tick() == []
    (modules / "late.py").write_text("def beacon(config): return [{}]")
    assert len(minion.tick()) == 1


def test_a_package_keeps_its_submodules_until_one_changes(ticker, modules):
    (modules / "pack").mkdir()
    (modules / "pack" / "__init__.py").write_text(
        "def beacon(config):\n from . import inner\n inner.N += 1\n return [{'counts': inner.N}]"
    )
    (modules / "pack" / "inner.py").write_text("N = 0")
    beacons = {name: [{"beacon_module": "pack"}] for name in "ab"}
    minion = ticker(beacons, beacons_dirs=[str(modules)])
    minion.tick()
    minion.refresh()
    assert counts(minion) == {"a": 2, "b": 2}
    (modules / "pack" / "inner.py").write_text("N = 100")
    minion.refresh()
    assert counts(minion) == {"a": 101, "b": 101}


def test_what_salt_provides_is_fresh_after_a_refresh(ticker, modules):
    (modules / "seen.py").write_text(
        "def beacon(config): return [{'counts': "
        "[__salt__['my.age'](), __grains__['age'], __pillar__['age'], __opts__['age']]}]"
    )
    minion = ticker({"seen": []}, beacons_dirs=[str(modules)])
    for age in range(3):
        minion.functions = {"my.age": lambda age=age: age}
        minion.opts = {**minion.opts, "age": age, "grains": {"age": age}, "pillar": {"age": age}}
        minion.refresh()
        assert counts(minion) == {"seen": [age] * 4}


def test_refreshes_do_not_delay_an_interval(counters):
    minion = counters("a")
    minion.opts["beacons"]["a"].append({"interval": "3"})
    fired = []
    for _ in range(7):
        minion.refresh()
        fired.append(len(minion.tick()))
    assert fired == [0, 0, 0, 1, 0, 0, 1]


def test_a_forked_job_closes_nothing(counters, notes):
    minion = counters("a")
    minion.tick()
    child = os.fork()
    if child == 0:
        minion.opts["beacons"] = {}
        minion.tick()
        os._exit(0)
    os.waitpid(child, 0)
    assert notes.read_text() == "start a v1 after 0\n"


def polled(minion, change):
    """Tick, make `change` during a refresh, and return the data of the next two ticks."""
    minion.tick()
    minion.refresh()
    change()
    minion.refresh()
    return [event["data"] for _ in range(2) for event in minion.tick()]


def test_load_fires_for_a_change_and_not_for_a_refresh(ticker, monkeypatch):
    monkeypatch.setattr(os, "getloadavg", lambda: (0.5, 0.5, 0.5))
    averages = {name: [0.0, 1.0] for name in ("1m", "5m", "15m")}
    settings = [{"averages": averages}, {"onchangeonly": True}, {"emitatstartup": False}]
    minion = ticker({"load": settings})
    (event,) = polled(minion, lambda: monkeypatch.setattr(os, "getloadavg", lambda: (2, 2, 2)))
    assert event["1m"] == 2


def test_pkg_reports_an_install_during_a_refresh(ticker):
    installed = {}
    functions = {
        "pkg.upgrade_available": None,
        "pkg.version": lambda name, **_: installed.get(name),
        "pkg.latest_version": lambda *_, **__: "",
    }
    minion = ticker({"pkg": [{"pkgs": ["zsh"]}]}, functions=functions)
    (event,) = polled(minion, lambda: installed.update(zsh="5"))
    assert (event["pkg"], event["status"]) == ("zsh", "installed")


def ships(name):
    return Path(salt.beacons.__path__[0], f"{name}.py").exists()


@pytest.mark.parametrize("name", [name for name in ("adb", "glxinfo") if ships(name)] or ["none"])
def test_a_device_beacon_does_not_fire_again(ticker, scratch, monkeypatch, name):
    """Salt 3008 ships neither, so there this checks only that no event comes."""
    (scratch / name).touch(mode=0o755)
    monkeypatch.setenv("PATH", f"{scratch}:{os.environ['PATH']}")
    functions = {
        "cmd.run": lambda *_, **__: "List\nphone\tdevice",
        "cmd.retcode": lambda *_, **__: 0,
    }
    settings = [{"user": "root"}, {"states": ["device"]}, {"screen_event": True}]
    minion = ticker({name: settings}, functions=functions)
    assert len(minion.tick()) == ships(name)
    assert polled(minion, lambda: None) == []


def test_sh_keeps_its_tracer_until_it_is_removed(ticker, scratch, monkeypatch):
    (scratch / "strace").write_text(f"#!/bin/sh\nexec {shutil.which('sleep')} 600\n")
    (scratch / "strace").chmod(0o755)
    monkeypatch.setenv("PATH", f"{scratch}:{os.environ['PATH']}")
    functions = {"cmd.shells": lambda: ["/bin/sh"], "status.procs": lambda: {"0": {"cmd": "sh"}}}
    process = psutil.Process()
    children, descriptors = set(process.children()), process.num_fds()
    minion = ticker({"sh": []}, functions=functions)
    polled(minion, lambda: None)
    (tracer,) = set(process.children()) - children
    minion.opts["beacons"] = {}
    minion.tick()
    wait_for(lambda: not tracer.is_running() or tracer.status() == "zombie", "the tracer to end")
    assert process.num_fds() <= descriptors


def test_every_stock_module_loads_as_it_does_for_salt(ticker):
    loader = ticker({}, hotpath=False).salt.beacons
    available = {key.partition(".")[0] for key in loader if key.endswith(".beacon")}
    assert {"log", "load", "status"} <= available
    for name in available:
        module = PrivateModule(name, loader)
        assert module.load()
        assert module.globals is not loader[f"{name}.beacon"].__globals__
        assert not module.is_outdated(loader)
