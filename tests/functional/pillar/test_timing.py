"""Where a compile's time goes, as the status, the doctor and the log say it without the broker."""

import contextlib
import json
import logging
import os
import signal
import time

import pytest
import salt.loader
import salt.pillar

from saltext.hotpath._core import pillar_times, store
from saltext.hotpath._monitoring import recorder
from tests.support.daemons import Master
from tests.support.git import Repository
from tests.support.git_locks import Child
from tests.support.monitoring import findings, status
from tests.support.waiting import wait_for

SECRET = "hunter2"
#: An ext_pillar, and an SLS file, that block while a file exists.
GATED_EXT_PILLAR = """
import os, time

def ext_pillar(minion_id, pillar, gate, token):
    while os.path.exists(gate):
        time.sleep(0.02)
    return {"token": token}
"""
GATED_SLS = "#!py\nimport os, time\ndef run():\n  while os.path.exists({!r}): time.sleep(0.02)\n"
TOP = "base: {'*': [quick, outer]}"


@pytest.fixture
def gate(scratch):
    (scratch / "gate").touch()
    return scratch / "gate"


@pytest.fixture
def master(scratch):
    (scratch / "modules" / "pillar").mkdir(parents=True)
    (scratch / "modules" / "pillar" / "cmdb.py").write_text(GATED_EXT_PILLAR)
    return Master(
        scratch / "master",
        hotpath=["pillar", "git_provider"],
        hotpath_slow_request_seconds=0.5,
        module_dirs=[str(scratch / "modules")],
    )


def sls_files(gate):
    gated = GATED_SLS.format(str(gate))
    return {
        "top.sls": TOP,
        "quick.sls": "a: 1",
        "outer.sls": "include: [inner]",
        "inner.sls": gated,
    }


@contextlib.contextmanager
def compiling(master, prepare=lambda: None):
    """Compile a pillar in a child that is the master daemon. Yield a function that awaits it."""
    result = master.root / "result"

    def run_daemon():
        opts = master.opts
        salt.loader.utils(opts)  # Salt imports its extensions when it builds a loader.
        logging.getLogger("saltext").addHandler(logging.FileHandler(master.log_file))
        with recorder.running("master", opts):
            prepare()
            pillar = salt.pillar.Pillar(opts, {}, "web", "base").compile_pillar()
            store.write(result, dict(pillar))
            signal.pause()

    with Child(run_daemon):
        yield lambda: wait_for(lambda: store.read(result), "the pillar")


def slowest_step(master, is_wanted):
    def find():
        steps = [each["steps"][0] for each in status(master).get("slow_pillars", ())]
        return next((step for step in steps if is_wanted(step) and step["seconds"] > 1), None)

    return wait_for(find, "the slow step", interval=0.2)


def test_an_ext_pillar_is_told_from_its_namesake_without_its_arguments(master, gate):
    gates = [str(gate.with_name("open")), str(gate)]
    master.configure(ext_pillar=[{"cmdb": {"gate": each, "token": SECRET}} for each in gates])
    with compiling(master) as result:
        assert slowest_step(master, lambda step: step["name"] == "cmdb #2")["running"]
        (running,) = findings(master.opts, "slow_request")
        assert running["severity"] == "warning"
        assert "_pillar of the minion 'web', has been running" in running["message"]
        gate.unlink()
        assert result() == {"token": SECRET}
        (ended,) = status(master)["slow_pillars"]
    assert ended["ended"]
    assert "cmdb #2" in [step["name"] for step in ended["steps"] if not step["running"]]
    assert "_pillar of the minion 'web' took" in master.log()
    assert "the ext_pillar 'cmdb #2'" in master.log()
    for text in (master.log(), json.dumps([running, ended])):
        assert SECRET not in text
        assert str(gate) not in text


def test_an_included_sls_gets_its_own_time(master, gate):
    for name, text in sls_files(gate).items():
        (master.pillar / name).write_text(text)
    with compiling(master):
        step = slowest_step(master, lambda step: step["name"] == "inner")
        (compile_,) = status(master)["slow_pillars"]
    assert (step["kind"], step["file"]) == ("sls", str(master.pillar / "inner.sls"))
    assert sum(each["seconds"] for each in compile_["steps"]) <= compile_["seconds"] + 0.01


def test_an_sls_in_git_is_named_with_its_ext_pillar(master, gate, scratch):
    repository = Repository(scratch / "repository", sls_files(gate))
    master.configure(ext_pillar=[{"git": [f"master {repository.url}"]}])

    def fetch():
        salt.loader.runner(master.opts)["git_pillar.update"]()

    with compiling(master, fetch):
        step = slowest_step(master, lambda step: step["name"] == "inner")
        assert len(status(master)["slow_pillars"]) == 1
    assert step["within"] == "git"


def test_a_compile_succeeds_though_it_cannot_write_its_times(master):
    (master.pillar / "top.sls").write_text("base: {'*': [quick]}")
    (master.pillar / "quick.sls").write_text("a: 1")
    folder = store.folder(master.config["sock_dir"], "master")
    with compiling(master, (folder / "pillar-times").touch) as result:
        assert result() == {"a": 1}
        assert status(master)["slow_pillars"] == []
    assert "the daemon cannot report" in master.log()


def test_only_the_latest_slow_compiles_leave_a_file(scratch):
    with Child(lambda: pillar_times.TimesFile(scratch, "killed", 0)) as child:
        assert child.wait() == 0
    for number in range(300):
        file = pillar_times.TimesFile(scratch, str(number), 0)
        file.update(1, [], None)
        file.close(keep=number % 2 == 0)
    assert len(os.listdir(scratch / "pillar-times")) == 100
    kept = {int(each.minion) for each in pillar_times.compiles(scratch)}
    assert 298 in kept
    assert all(number % 2 == 0 for number in kept)


def test_a_requests_time_outside_its_compile_is_not_blamed_on_an_sls(scratch):
    def steps(start, end):
        found = pillar_times.steps_of_request(scratch, os.getpid(), start, end)
        return [(step["kind"], round(step["seconds"])) for step in found]

    file = pillar_times.TimesFile(scratch, "web", 0)
    file.update(2, [(pillar_times.Step("sls", "users"), 2)], None)
    file.close(keep=True)
    now = time.time()
    assert steps(now - 1000, now + 2) == [("setup", 1000), ("sls", 2)]
    assert steps(now + 3, now + 10) == [("setup", 7)], "the compile was an earlier request's"
