"""What the status, the doctor, the alerts and the log say about the requests of a real master."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import salt.client
import salt.master
import salt.payload

from tests.integration.broker.support import WORKERS, enqueue
from tests.support.daemons import Minion, scratch_folder
from tests.support.fleet import Fleet, PillarMaster, receive
from tests.support.monitoring import findings, status
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

SECRET = "hunter2"
SLOW_SLS = """
{% do salt['cmd.shell']('while test -e ' ~ grains.sls_gate ~ '; do sleep 0.1; done') %}
password: hunter2
"""


@pytest.fixture(scope="module")
def master():
    config = {
        "hotpath": True,
        "worker_threads": WORKERS,
        "hotpath_slow_request_seconds": 5,
        "minimum_auth_version": 2,
    }
    with scratch_folder() as folder:
        master = PillarMaster(folder / "master", **config)
        (master.pillar / "top.sls").write_text("base: {'sls_gate:*': [{match: grain}, users]}")
        (master.pillar / "users.sls").write_text("include: [accounts]")
        (master.pillar / "accounts.sls").write_text(SLOW_SLS)
        with master:
            yield master


@pytest.fixture(scope="module")
def fleet(master):
    with Fleet(master.root.parent / "fleet", master) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def web(fleet):
    return fleet.sign_in("web")


def until(master, read, what):
    """Wait for a true result of ``read(broker's status)``."""
    return wait_for(lambda: read(status(master)["broker"]), what, interval=0.25)


def slowest_steps(broker):
    return [row["steps"][0]["name"] for row in broker["running"] if row["steps"]]


def settled(master, member):
    """Return the broker's status, once it has counted every request that has had its reply."""

    def markers(broker):
        return broker["commands"].get("_mine_flush", {}).get("count", 0)

    before = markers(until(master, lambda broker: broker, "the first report"))
    member.fleet.ask(member.request("_mine_flush"))
    return until(master, lambda broker: markers(broker) > before and broker, "the next report")


def test_one_command_names_the_minion_and_the_ext_pillar_that_back_the_master_up(
    master, fleet, web, scratch
):
    gate = scratch / "gate"
    minion = Minion(scratch / "tardy", master, grains={"gate": str(gate)})
    with minion, master.events() as events, salt.client.LocalClient(mopts=master.opts) as client:
        # Publishing a job takes a worker too, so no job may start until all are published.
        minion.signal(signal.SIGSTOP)
        for _ in range(WORKERS):
            assert client.run_job("tardy", "pillar.items", timeout=60)
        until(master, lambda broker: not broker["overloaded"], "a calm master")
        gate.touch()
        minion.signal(signal.SIGCONT)
        until(master, lambda broker: slowest_steps(broker) == ["obedient"] * WORKERS, "the hang")
        waiting = enqueue(fleet, web.cheap_request(), web.event_request("tag", SECRET))
        until(
            master,
            lambda broker: (
                broker["overloaded"]
                and broker["queue"].get("_file_hash", {}).get("oldest_wait_seconds", 0) > 6
            ),
            "the overload",
        )

        printed = " ".join(master.shell("salt-run", "hotpath.doctor").stdout.split())
        for name in ("overloaded", "_pillar of the minion 'tardy'", "the ext_pillar 'obedient'"):
            assert name in printed
        (finding,) = findings(master.opts, "broker_overloaded")
        assert f"_pillar of the minion 'tardy' ({WORKERS} workers" in finding["message"]
        assert finding["fix"].startswith("Make the ext_pillar 'obedient' faster")
        assert "More workers would not help" in finding["fix"]
        assert "warning" in [each["severity"] for each in findings(master.opts, "slow_request")]

        shown = master.run("hotpath.status")
        running, queue = shown["broker"]["running"], shown["broker"]["queue"]
        workers = {pid for _, _, pid in master.renders()[-WORKERS:]}
        assert {row["pid"] for row in running} == workers
        assert {(row["command"], row["address"]) for row in running} == {("_pillar", "127.0.0.1")}
        assert all(row["seconds"] > 6 for row in running)
        assert queue["_file_hash"]["count"] == 1
        assert shown["broker"]["top_minions"][0]["minion"] == "tardy"
        assert {each["pid"] for each in shown["slow_pillars"] if not each["ended"]} == workers

        def alert():
            seen = events.seen("salt/hotpath/broker/overloaded")
            return next((data for _, data in seen if data["minions"] == ["tardy"]), None)

        assert wait_for(alert, "the alert")["commands"] == ["_pillar"]
        gate.unlink()
        receive(waiting)

    wait_for(lambda: "its overload ended" in master.log(), "the end of the overload")
    log = master.log()
    assert re.search(r"is overloaded: .*_pillar of the minion 'tardy'", log)
    assert re.search(r"_pillar of the minion 'tardy' has been running for [\d.]+ s in worker", log)
    assert re.search(r"the minion 'tardy' took .* the ext_pillar 'obedient'", log)
    broker = settled(master, web)
    assert broker["slowest"][0]["minion"] == "tardy"
    assert "obedient" in [step["name"] for step in broker["slowest"][0]["steps"]]
    assert broker["commands"]["_file_hash"]["wait_seconds"]["max"] > 6
    argument = master.config["ext_pillar"][0]["obedient"]
    for text in (printed, json.dumps(shown), json.dumps(broker), log):
        assert not any(secret in text for secret in (SECRET, argument, str(gate)))


def test_a_killed_worker_leaves_the_sls_that_it_hung_in(master, fleet, web, scratch):
    member = fleet.sign_in("old")
    member.version = 2
    (gate := scratch / "gate").touch()
    errors = settled(master, web)["commands"].get("_pillar", {}).get("errors", 0)
    client = fleet.send(member.pillar_request(sls_gate=str(gate)))

    def hanging(broker):
        rows = [row for row in broker["running"] if row["minion"] == "old" and row["steps"]]
        rows = [row for row in rows if row["seconds"] > broker["slowest"][-1]["seconds"]]
        return next((row for row in rows if row["steps"][0]["name"] == "accounts"), None)

    try:
        row = until(master, hanging, "the SLS to hang")
        assert row["steps"][0]["file"] == str(master.pillar / "accounts.sls")
        assert row["steps"][0]["running"]
        os.kill(row["pid"], signal.SIGKILL)
        receive(client)
    finally:
        gate.unlink()
    broker = settled(master, web)
    assert row["pid"] not in [each["pid"] for each in broker["running"]]
    assert broker["commands"]["_pillar"]["errors"] == errors + 1
    (lost,) = [each for each in broker["slowest"] if each["minion"] == "old"]
    assert lost["failed"]
    assert "old" not in [each["minion"] for each in status(master)["slow_pillars"]]


def test_requests_and_errors_are_counted_by_command(master, fleet, web):
    cases = [
        ("_file_hash", 0, web.cheap_request()),
        ("_pillar", 0, web.pillar_request()),
        ("_pillar", 1, web.pillar_request(fail=True)),
        ("_master_tops", 0, web.request("_master_tops", opts={}, grains={})),
        # Salt's handler raises, and the reply is encrypted like any other.
        ("_file_list", 1, web.request("_file_list", saltenv="base", prefix=7)),
        ("ping", 0, fleet.clear({"cmd": "ping"})),
        ("_auth", 0, web.sign_in_request()),
        ("publish", 1, fleet.clear({"cmd": "publish"})),
        ("other", 1, web.request("made_up")),
        ("other", 1, fleet.clear({"cmd": "_pillar", "id": "stranger"})),
        ("unreadable", 1, salt.payload.dumps({"enc": "aes", "load": b"\xff" * 99, "version": 2})),
    ]
    before = settled(master, web)["commands"]
    for _, _, request in cases:
        fleet.ask(request)
    broker = settled(master, web)
    for name in {name for name, _, _ in cases}:
        totals, earlier = broker["commands"][name], before.get(name, {"count": 0, "errors": 0})
        errors = [error for command, error, _ in cases if command == name]
        counted = [totals[key] - earlier[key] for key in ("count", "errors")]
        assert counted == [len(errors), sum(errors)], name
        for times in (totals["wait_seconds"], totals["run_seconds"]):
            assert 0 <= times["p50"] <= times["p90"] <= times["p99"] <= times["max"]
            assert len(times["buckets"]) == len(broker["histogram_bounds_seconds"])
            assert times["buckets"][-1] == totals["count"]


def test_made_up_commands_and_ids_do_not_grow_the_status(master, fleet, web):
    member = fleet.sign_in("inventive")
    member.version = 2
    before = settled(master, web)["commands"]
    with fleet.connect() as client:
        for number in range(300):
            for request in (
                fleet.clear({"cmd": f"fake{number}", "id": f"fake{number}"}),
                member.cheap_request(id=f"minion{number}"),
            ):
                client.send_multipart([b"", request])
                receive(client)
    broker = settled(master, web)
    assert broker["commands"].keys() - before.keys() <= {"other", "_file_hash"}
    assert len(broker["top_minions"]) == len(broker["slowest"]) == 10
    assert "fake" not in json.dumps(broker)


def test_each_command_of_this_salt_has_a_name():
    source = Path(__file__).parents[3] / "src/request/broker/classify/command.rs"
    named = set(re.findall(r'"(\w+)"', source.read_text()))
    assert {*salt.master.AESFuncs.expose_methods, *salt.master.ClearFuncs.expose_methods} <= named
