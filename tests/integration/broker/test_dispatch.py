"""Which requests run, and when."""

import os
import stat
import time

import psutil
import pytest
import salt.payload
import salt.transport.zeromq

from tests.integration.broker.support import (
    TTL,
    WORKERS,
    enqueue,
    events_of,
    is_served,
    send_and_disconnect,
)
from tests.support.daemons import Minion
from tests.support.fleet import Member, receive, stuck_workers
from tests.support.waiting import wait_for


def test_stock_and_patched_minions_and_the_salt_command_are_served(master, scratch):
    (master.states / "big").write_bytes(os.urandom(3 << 20))
    with Minion(scratch / "stock", master) as minion:
        assert master.cli("salt", "-t60", minion.id, "pillar.ls") == {minion.id: ["for"]}
    patched = Minion(scratch / "patched", master, hotpath=True)
    patched.register_with(master)
    copy = patched.call("cp.get_file", "salt://big", str(scratch / "copy"))
    assert copy == str(scratch / "copy")
    assert (scratch / "copy").read_bytes() == (master.states / "big").read_bytes()


def test_the_queue_process_keeps_stock_settings(master):
    assert master.queue_process().nice() == psutil.Process().nice() + 1
    sockets = list((master.root / "s").glob("workers*.ipc"))
    assert master.root / "s" / "workers.ipc" in sockets
    assert {stat.S_IMODE(path.stat().st_mode) for path in sockets} == {0o600}


def test_requests_go_only_to_the_idle_worker(master, web, db):
    with stuck_workers(master, db, WORKERS - 1):
        assert all(is_served(web) for _ in range(20))


@pytest.mark.parametrize("oldest_protocol", [False, True])
def test_only_writes_run_after_their_client_has_left(
    master, fleet, web, db, oldest_protocol, monkeypatch
):
    monkeypatch.setattr(web, "version", 2 if oldest_protocol else web.version)
    with master.events() as events:
        with stuck_workers(master, db, WORKERS):
            writes = [web.event_request("left", number) for number in range(20)]
            send_and_disconnect(master, fleet, web.pillar_request(name="abandoned"), *writes)
        assert sorted(events_of(events, "left", 20)) == list(range(20))
    assert web.read_pillar(fleet.ask(web.pillar_request())) == {"for": "web"}
    assert master.renders("abandoned") == []


def test_a_forged_request_is_not_reported_as_a_minions_lost_write(master, fleet, db):
    forged = {"enc": "aes", "version": 3, "id": "victim", "load": bytes(5 << 20)}
    with stuck_workers(master, db, WORKERS):
        send_and_disconnect(master, fleet, salt.payload.dumps(forged))
    wait_for(lambda: "A key may have rotated" in master.log(), "the refusal")
    assert "the minion 'victim'" not in master.log()


def test_time_in_the_queue_does_not_age_a_write(master, fleet, web, db):
    def sent_at(moment, number):
        return web.request("_minion_event", tag="aged", data=number, ts=moment)

    has_ttl = fleet.version > 2
    with master.events() as events:
        with stuck_workers(master, db, WORKERS):
            expiry = int(time.time()) + 15 * has_ttl
            writes = [sent_at(expiry - TTL, 1), sent_at(expiry - TTL - 17, 2)]
            send_and_disconnect(master, fleet, *writes, web.event_request("aged", 3))
            wait_for(lambda: time.time() > expiry + 1, "the first write to expire")
        # The second write had already expired when it arrived.
        expected = [1, 3] if has_ttl else [1, 2, 3]
        assert events_of(events, "aged", len(expected)) == expected
    if has_ttl:
        wait_for(lambda: "may have lost a record of the minion 'web'" in master.log(), "a warning")
    assert (fleet.ask(sent_at(expiry - TTL, 4)) == "bad load") == has_ttl


def test_sign_ins_and_returns_pass_queued_pillars(master, fleet, web, db):
    newcomer = Member(fleet, "newcomer")
    requests = [web.pillar_request() for _ in range(3)]
    requests += [web.request("_return", jid="1" * 20, fun="test.ping", **{"return": True})]
    requests += [newcomer.sign_in_request()]
    with stuck_workers(master, db, WORKERS - 1):
        with stuck_workers(master, db, 1):
            client = enqueue(fleet, *requests)
        replies = [receive(client) for _ in requests]
    is_pillar = [isinstance(reply, dict) and "pillar" in reply for reply in replies]
    assert is_pillar == [False, False, True, True, True]


def test_a_retry_joins_its_pillar_or_gets_the_cached_one(master, fleet, web, scratch):
    request = web.pillar_request(name="retried", gate=str(scratch / "gate"))
    (scratch / "gate").touch()
    with fleet.send(request):
        wait_for(lambda: master.renders("retried"), "the render to start")
    retry = enqueue(fleet, request)
    (scratch / "gate").unlink()
    assert web.read_pillar(receive(retry)) == {"for": "web"}
    assert web.read_pillar(fleet.ask(request)) == {"for": "web"}
    assert len(master.renders("retried")) == 1


def test_a_pillar_with_errors_is_not_cached(master, fleet, web):
    request = web.pillar_request(name="failing", fail=True)
    for _ in range(2):
        assert "_errors" in web.read_pillar(fleet.ask(request))
    assert len(master.renders("failing")) == 2


def test_a_cached_pillar_is_not_served_once_the_minions_key_is_deleted(master, fleet):
    member = fleet.sign_in("deleted")
    request = member.pillar_request()
    kept = fleet.ask(request)
    assert fleet.ask(request) == kept
    (master.root / "pki" / "minions" / "deleted").unlink()
    assert fleet.ask(request) != kept


def test_a_cached_pillar_is_not_served_once_its_request_has_expired(fleet, web):
    expiry = int(time.time()) + 3
    request = web.request("_pillar", grains={}, saltenv=None, ver="2", ts=expiry - TTL)
    first = fleet.ask(request)
    wait_for(lambda: time.time() > expiry, "the request to expire")
    again = fleet.ask(request)
    assert again == "bad load" or (fleet.version == 2 and again != first)


def test_equal_publish_calls_are_two_jobs(master, fleet, db):
    key = next((master.root / "cache").glob(".*_key")).read_text()
    job = {"tgt": "web", "tgt_type": "glob", "fun": "test.ping", "arg": [], "ret": "", "jid": ""}
    request = fleet.clear({"cmd": "publish", "key": key, "user": master.config["user"], **job})
    with stuck_workers(master, db, WORKERS):
        clients = [enqueue(fleet, request) for _ in range(2)]
    assert len({receive(client)["load"]["jid"] for client in clients}) == 2
