"""Under ``RLIMIT_AS``, a request or reply that cannot be copied fails only that request."""

import pytest

from tests.support.requests import Peer, run_script

pytestmark = pytest.mark.oldest_and_newest

SIZE = 40 << 20

#: The limit is set after the request is encoded, so that the client hits it and the codec does not.
SCRIPT = """
    import json, os, resource, sys, tempfile
    import salt.payload
    from tests.support.requests import Loop, attempt, send_until_answered

    uri, large_uri, size, headroom = *sys.argv[1:3], *map(int, sys.argv[3:])
    stock_dumps, limits = salt.payload.dumps, resource.getrlimit(resource.RLIMIT_AS)

    def dumps_and_limit(load):
        salt.payload.dumps, payload = stock_dumps, stock_dumps(load)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + headroom, limits[1]))
        return payload

    stderr = tempfile.TemporaryFile()
    with Loop() as loop:
        client = loop.client(uri)
        send_until_answered(loop, client, "starts libzmq's threads")
        tested = loop.client(large_uri) if large_uri else client
        load = "a" * size
        saved = os.dup(2)
        os.dup2(stderr.fileno(), 2)
        salt.payload.dumps = dumps_and_limit
        outcome = attempt(loop, tested, load)
        os.dup2(saved, 2)
        after = attempt(loop, client, "small")
        resource.setrlimit(resource.RLIMIT_AS, limits)
    stderr.seek(0)
    print(json.dumps([type(outcome).__name__, after, stderr.read().decode()]))
"""


@pytest.fixture(autouse=True)
def one_arena(monkeypatch):
    """glibc reserves 64 MiB for each extra arena, and a copy could fit there despite the limit."""
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")


def test_a_request_that_cannot_be_copied(peer):
    assert run_script(SCRIPT, peer.uri, "", SIZE, 2 << 20) == ["MemoryError", "small", ""]


def test_a_reply_that_cannot_be_copied(peer):
    with Peer(answer="a" * SIZE) as large:
        result = run_script(SCRIPT, peer.uri, large.uri, 1, SIZE * 3 // 2)
    assert result == ["MemoryError", "small", ""]
