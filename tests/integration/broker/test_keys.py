"""What the broker does when it cannot read a request."""

import os
import time

import salt.crypt
import salt.payload

from saltext.hotpath._broker import queue
from tests.integration.broker.support import WORKERS, enqueue, is_served, send_and_disconnect
from tests.support.edited_salt import EditedSalt
from tests.support.fleet import Fleet, PillarMaster, receive, stuck_workers
from tests.support.monitoring import findings, status
from tests.support.waiting import wait_for

WARNING = "that a worker accepted"

#: While the file at `path` exists, Salt's cipher cannot be created in the broker's process.
BREAK = """
import salt.crypt, sys
stock = salt.crypt.Crypticle.__init__
def init(self, *args, **kwargs):
    if os.path.exists({path!r}) and sys._getframe(1).f_globals["__name__"].startswith("saltext."):
        raise TypeError("a new argument is missing")
    stock(self, *args, **kwargs)
salt.crypt.Crypticle.__init__ = init
"""


def next_statistics(master, member):
    """Return the broker's status once it includes everything that has happened so far."""
    for _ in range(2):
        before = wait_for(lambda: status(master).get("broker"), "the status")["requests_total"]
        member.fleet.ask(member.sign_in_request())
        wait_for(lambda n=before: status(master)["broker"]["requests_total"] > n, "a new status")
    return status(master)["broker"]


def test_only_a_read_failure_of_the_broker_itself_is_reported(scratch):
    break_flag = scratch / "fault"
    edited = EditedSalt(scratch / "salt")
    edited.at_start(BREAK.format(path=str(break_flag)))
    config = {"hotpath": ["request_broker"], "minimum_auth_version": 2, "loop_interval": 1}
    master = PillarMaster(scratch / "m", env=edited.env, **config)
    with master, Fleet(scratch / "f", master) as fleet:
        web = fleet.sign_in("web")
        break_flag.touch()
        for load in (b"", os.urandom(96), os.urandom(100_000), {"cmd": "_pillar"}):
            for version, name in [(2, "web"), (3, "web"), (3, "nobody"), (3, "../web")]:
                garbage = {"enc": "aes", "version": version, "id": name, "load": load}
                fleet.ask(salt.payload.dumps(garbage))
        fleet.ask(fleet.clear({"cmd": "unknown"}))
        assert next_statistics(master, web)["unread_total"] == 0
        assert WARNING not in master.log()

        assert all(is_served(web) for _ in range(5))
        broker = next_statistics(master, web)
        assert broker["unread_total"] == 5
        assert "TypeError: a new argument is missing" in broker["unread_cause"]
        wait_for(lambda: WARNING in master.log(), "the warning")
        assert master.log().count(WARNING) < 5
        assert broker["unread_cause"] in master.log()
        (finding,) = findings(master.opts, "broker_cannot_read")
        assert broker["unread_cause"] in finding["message"]

        break_flag.unlink()
        assert is_served(web)
        assert next_statistics(master, web)["unread_cause"] is None
        assert not findings(master.opts, "broker_cannot_read")


def test_a_worker_that_still_has_a_rotated_key_causes_no_warning(scratch):
    config = {"hotpath": ["request_broker"], "minimum_auth_version": 2, "loop_interval": 1}
    with PillarMaster(scratch / "m", **config) as master, Fleet(scratch / "f", master) as fleet:
        old, new = fleet.sign_in("old"), fleet.sign_in("new")
        old.version = 2
        # A busy worker does not learn of the rotation.
        with stuck_workers(master, old, WORKERS - 1):
            with stuck_workers(master, old, 1):
                dropfile = master.root / "dropfile"
                dropfile.write_text(master.opts["id"])
                dropfile.chmod(0o400)
                dropfile.rename(master.root / "cache" / ".dfn")
                wait_for(lambda: not (master.root / "cache" / ".dfn").exists(), "the rotation")
                # The broker verifies a large request only with the current key.
                client = enqueue(fleet, old.pillar_request(padding="x" * 100_000))
            assert old.read_pillar(receive(client)) == {"for": "old"}
        assert next_statistics(master, new)["unread_total"] == 0
        assert WARNING not in master.log()


def test_the_shared_key_does_not_stand_in_for_a_missing_session_key(master, fleet, web, db):
    load = {"cmd": "_minion_event", "id": "absent", "ts": int(time.time())}
    shared = salt.crypt.Crypticle(fleet.opts, web._keys["aes"])
    forged = {"enc": "aes", "version": 3, "id": "absent", "load": shared.dumps(load)}
    before = next_statistics(master, db)["records_refused_total"]
    with stuck_workers(master, db, WORKERS):
        send_and_disconnect(master, fleet, salt.payload.dumps(forged))
    assert next_statistics(master, db)["records_refused_total"] == before


def test_no_pillar_is_cached_if_keys_are_not_files(master):
    opts = {**master.opts, "keys.cache_driver": "localfs_key"}
    assert queue._settings(opts, None).keep_pillars_ms > 0
    assert queue._settings({**opts, "keys.cache_driver": "mmap_key"}, None).keep_pillars_ms == 0
