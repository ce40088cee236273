"""Compares the codec with stock in a process that runs out of memory under ``RLIMIT_AS``."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.oldest_and_newest

#: Each call runs in a forked child, so that an abort loses only one result and Salt is imported
#: once.
PROGRAM = """
import datetime, functools, json, logging, os, resource, signal, sys
import salt.payload
from saltext.hotpath import _codec

logging.disable()
MB, NO_LIMIT = 1 << 20, resource.RLIM_INFINITY
stock = salt.payload.dumps

def repeated(count, item):
    # Nested, since Salt limits the length of one list.
    inner = b"\\xdc" + (1000).to_bytes(2, "big") + stock(item) * 1000
    return b"\\xdc" + (count // 1000).to_bytes(2, "big") + inner * (count // 1000)

VALUES = {
    "dumps": {
        "bytes": lambda: bytes(40 * MB),
        "text": lambda: "a" * 40 * MB,
        "text that needs encoding": lambda: "\\xe9" * 20 * MB,
        "many strings": lambda: [["a" * 1000] * 200] * 200,
        "many numbers": lambda: [[0.5] * 2000] * 2000,
        "a dictionary": lambda: dict.fromkeys(range(1000), "a" * 40_000),
        "a set": lambda: set(range(1 << 40, (1 << 40) + 600_000)),
        "one that fits": lambda: "a" * 1000,
    },
    "loads": {
        "bytes": lambda: stock(b"\\xff" * 40 * MB),
        "text": lambda: stock("a" * 40 * MB),
        "an extension": lambda: b"\\xc9" + (40 * MB).to_bytes(4, "big") + b"\\1" + bytes(40 * MB),
        "a long list": lambda: stock([[None] * 1_000_000] * 5),
        "a large dictionary": lambda: stock(dict.fromkeys(range(600_000))),
        "many floats": lambda: repeated(2_000_000, 0.5),
        "many integers": lambda: repeated(2_000_000, 1 << 40),
        "many negative integers": lambda: repeated(2_000_000, -1000),
        "many strings": lambda: repeated(2_000_000, "abc"),
        "many lists": lambda: repeated(2_000_000, []),
        "many dictionaries": lambda: repeated(2_000_000, {1: 2}),
        "many dates": lambda: repeated(20_000, [datetime.datetime(2024, 1, 1), *[0.5] * 100]),
        "one that fits": lambda: stock("a" * 1000),
    },
}

def outcome(function, make, headroom):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(120)  # A panic can hang when there is no memory for its backtrace.
        value = make()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        # Made in advance, since a failure may leave no memory even to report it.
        lift_limit = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (NO_LIMIT, NO_LIMIT))
        resource.setrlimit(resource.RLIMIT_AS, (used + headroom, NO_LIMIT))
        try:
            try:
                function(value)
            finally:
                lift_limit()
            result = "returned"
        except BaseException as error:
            result = type(error).__name__
        os.write(writer, result.encode())
        os._exit(0)
    os.close(writer)
    status = os.waitpid(child, 0)[1]
    return os.read(reader, 100).decode() or f"died with status {status}"

name, headroom = sys.argv[1], int(sys.argv[2]) * MB
functions = getattr(_codec, f"faster_{name}")(salt.payload), getattr(salt.payload, name)
salt.payload.loads(stock(datetime.datetime(2024, 1, 1)))  # Imports what parses dates.
cases = VALUES[name] if headroom < 10 * MB else {"bytes": VALUES[name]["bytes"]}
print(json.dumps({
    case: [outcome(function, make, headroom) for function in functions]
    for case, make in cases.items()
}))
"""


def outcomes(function, headroom_mb):
    """Return, for each case, how our function and stock's ended."""
    command = [sys.executable, "-c", PROGRAM, function, str(headroom_mb)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, check=True)
    assert done.stderr == ""
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("function", "exception"), [("dumps", "MemoryError"), ("loads", "SaltDeserializationError")]
)
def test_a_lack_of_memory_raises_what_stock_raises(function, exception):
    found = outcomes(function, 3)
    assert found.pop("one that fits") == ["returned"] * 2
    for case, results in found.items():
        # Stock's exception handler can run out of memory too.
        assert set(results) <= {exception, "MemoryError"}, case
    assert found["bytes"] == [exception] * 2


def test_enough_memory_for_the_buffer_but_not_for_the_result():
    assert outcomes("dumps", 60) == {"bytes": ["MemoryError"] * 2}
