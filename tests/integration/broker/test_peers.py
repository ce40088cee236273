"""Connections: the ZeroMQ semantics that clients rely on, and what a bad client can cost."""

import re

import msgpack
import pytest
import salt.payload
import salt.transport.zeromq
import zmq
from salt.exceptions import SaltClientError

from tests.integration.broker.support import (
    MEMORY_MB,
    WORKERS,
    connect_tcp,
    enqueue,
    is_served,
    log_entries,
    read_to_the_end,
    send_and_disconnect,
)
from tests.support.fleet import PROBE_HASH, Member, receive, stuck_workers
from tests.support.requests import Loop, attempt
from tests.support.slow_peers import GREETING, HANDSHAKE, header
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def test_a_later_connection_takes_over_an_identity(master, fleet, web, db):
    with stuck_workers(master, db, WORKERS):
        send_and_disconnect(
            master, fleet, web.request("_mine_get", tgt="x", fun="y"), identity=b"same"
        )
        successor = fleet.connect(identity=b"same", immediate=True)
        assert successor.poll(90_000, zmq.POLLOUT)
        enqueue(fleet)
    assert web.read(receive(successor)) == {}
    rival = fleet.send(web.cheap_request(), identity=b"same")
    assert web.read(receive(rival)) == PROBE_HASH


def test_a_connection_that_was_taken_over_gets_only_what_it_asks_for_later(master, fleet, web, db):
    with stuck_workers(master, db, WORKERS):
        earlier = [web.pillar_request(name="taken"), web.event_request("taken over", 1)]
        first = enqueue(fleet, *earlier, identity=b"twice")
        successor = enqueue(fleet, web.event_request("taken over", 2), identity=b"twice")
    assert isinstance(receive(successor), bytes)
    first.send_multipart([b"", web.cheap_request()])
    assert web.read(receive(first)) == PROBE_HASH
    assert master.renders("taken") == []


def test_envelopes_and_heartbeats_of_libzmq_peers(fleet, web):
    client = fleet.connect(zmq.REQ, req_correlate=True, heartbeat_ivl=10, heartbeat_timeout=60_000)
    for _ in range(20):
        client.send(web.cheap_request())
        assert web.read(receive(client)) == PROBE_HASH


def test_a_libzmq_worker_is_served_too(master, fleet, db):
    path = max((master.root / "s").glob("workers*.ipc"), key=lambda path: len(path.name))
    request = fleet.clear({"cmd": "ping", "padding": "x" * 300_000})
    with stuck_workers(master, db, WORKERS), fleet.context.socket(zmq.REP) as worker:
        worker.rcvtimeo = 90_000
        worker.connect(f"ipc://{path}")
        client = fleet.send(request)
        assert worker.recv() == request
        worker.send(salt.payload.dumps("pong"))
        assert receive(client) == "pong"


def test_a_bad_peer_costs_its_own_connection_and_few_log_lines(master, fleet, web):
    queue = master.queue_process()
    descriptors, lines = queue.num_fds(), log_entries(master)
    for _ in range(100):
        for bad in (b"GET / HTTP/1.1\r\n", GREETING + bytes(9), HANDSHAKE + header(1 << 40)):
            with connect_tcp(master) as connection:
                connection.sendall(bad)
                read_to_the_end(connection)
        with connect_tcp(master) as connection:
            connection.sendall(GREETING[:20])
        assert fleet.ask(b"\x92") == {"msg": "bad load"}
    assert is_served(web)
    wait_for(lambda: queue.num_fds() <= descriptors, "the connections to be gone")
    assert log_entries(master) - lines < 30
    wait_for(lambda: "it does not speak ZMTP 3" in master.log(), "the warning")


def test_an_oversized_request_gets_an_error_that_names_the_limit(master, fleet):
    load = {"enc": "clear", "load": {"cmd": "ping", "padding": "x" * (MEMORY_MB << 19)}}
    cause = f"the limit is {MEMORY_MB << 19}, half of hotpath_broker_memory_mb"
    assert cause in fleet.ask(salt.payload.dumps(load))["error"]
    with Loop() as loop:
        client = loop.client(fleet.uri)
        error = attempt(loop, client, load)
        assert attempt(loop, client, {"enc": "aes", "load": "next"}) == "bad load"
    assert type(error) is SaltClientError
    assert cause in str(error)
    wait_for(lambda: cause in master.log(), "the warning")
    with connect_tcp(master) as announcer:
        announcer.sendall(HANDSHAKE + header(1 << 30))
        assert cause.encode() in read_to_the_end(announcer)


def test_malformed_requests_are_answered_and_cost_no_worker_and_few_log_entries(master, fleet, web):
    malformed = [
        [1],
        {"enc": "aes", "load": "text"},
        {"enc": "clear", "load": {"cmd": "unheard_of"}, "version": fleet.version},
        {"enc": "clear", "load": {"cmd": "_auth"}, "version": fleet.version},
        {"enc": "clear", "load": {"cmd": "ping"}, "version": None},
        {"date": msgpack.ExtType(78, b"never")},
    ]
    before = log_entries(master)
    client = fleet.send(*map(salt.payload.dumps, malformed * 50))
    assert "bad load" in [receive(client) for _ in malformed * 50]
    assert 0 < log_entries(master) - before < 100
    assert is_served(web)


def test_a_flood_of_failures_is_counted_and_hides_no_other_kind(master, fleet):
    job = {"tgt": "*", "fun": "test.ping", "arg": [], "ret": "", "jid": "", "user": "root"}
    flood = [fleet.clear({"cmd": "publish", "key": "wrong", **job})] * 100
    flood += [Member(fleet, f"../{number}").sign_in_request() for number in range(100)]
    before = log_entries(master)
    client = fleet.connect()
    for request in flood:
        client.send_multipart([b"", request])
        receive(client)
    impostor = {**fleet.auth.minion_sign_in_payload(), "id": "web"}
    impostor["pub"] = (master.root / "pki" / "master.pub").read_text()
    fleet.ask(fleet.clear(impostor))
    wait_for(lambda: "Authentication attempt from web failed" in master.log(), "the impostor")
    assert log_entries(master) - before < 80
    wait_for(lambda: re.search(r"held back \d+ more", master.log()), "a count")
