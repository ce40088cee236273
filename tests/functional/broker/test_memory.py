"""The broker and a `WorkerLink`, in processes whose allocations fail at an address-space limit."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgpack
import pytest
import zmq

pytestmark = pytest.mark.oldest_and_newest

MIB = 1 << 20
FAILED = "Some exception handling minion payload"

#: A script. Its arguments are ``broker`` or ``worker``, a folder for the sockets, and how many more
#: bytes it may map (0 for no limit).
PROCESS = """
import functools, resource, select, sys, time, types
import msgpack
from saltext.hotpath import _native

role, folder, spare = sys.argv[1], sys.argv[2], int(sys.argv[3])

@functools.cache
def limit_memory():
    if spare:
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))
    print("ready", flush=True)

if role == "broker":
    settings = types.SimpleNamespace(
        clients=folder + "/c", pools=[folder + "/w"], routes={}, default_pool=0, backlog=8,
        heartbeat_ms=None, memory=4 << 30, keep_pillars_ms=0, disk=0, spool_folders=[],
    )
    _native.run_broker(settings, None, print, lambda _: limit_memory())

link = _native.WorkerLink(folder + "/w")
limit_memory()
while select.select([link], [], []):
    try:
        received = link.receive()
    except MemoryError:
        continue
    if received:
        link.reply(msgpack.packb(bytes(msgpack.unpackb(received[0])["reply_size"])), False)
"""

Ask = Callable[..., Any]


@contextlib.contextmanager
def _process(role: str, folder: Path, spare: int) -> Iterator[None]:
    command = [sys.executable, "-c", PROCESS, role, str(folder), str(spare)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            assert process.stdout.readline() == b"ready\n"
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def _master(folder: Path, *, broker_spare: int = 0, worker_spare: int = 0) -> Iterator[Ask]:
    with (
        _process("broker", folder, broker_spare),
        _process("worker", folder, worker_spare),
        zmq.Context() as context,
        context.socket(zmq.REQ) as client,
    ):
        client.linger, client.rcvtimeo = 0, 60_000
        client.connect(f"ipc://{folder}/c")

        def ask(size: int = 0, reply_size: int = 1) -> Any:
            client.send(msgpack.packb({"reply_size": reply_size, "data": bytes(size)}), copy=False)
            return msgpack.unpackb(client.recv())

        yield ask


@pytest.fixture
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder whose path is short enough for sockets."""
    return tmp_path_factory.mktemp("b")


@pytest.mark.parametrize("size", [12 * MIB, 24 * MIB], ids=["copying", "reading"])
def test_a_worker_answers_a_request_that_it_has_no_memory_for(folder: Path, size: int) -> None:
    with _master(folder, worker_spare=16 * MIB) as ask:
        assert ask(size) == FAILED
        assert ask() == b"\0"


def test_the_broker_refuses_what_it_has_no_memory_for(folder: Path) -> None:
    # Larger than the 64 MiB heap that glibc may have mapped already for another thread.
    size = 128 * MIB
    with _master(folder, broker_spare=8 * MIB) as ask:
        assert "no memory" in ask(size)["error"]
        assert ask(reply_size=size) == FAILED
        assert ask() == b"\0"
