"""Compares the codec with Salt's, msgpack and msgspec: ``python -m tests.bench.codec``."""

import functools
import gc
import time
import timeit

import msgpack
import msgspec
import salt.payload

from saltext.hotpath import _codec
from tests.bench.table import OURS, STOCK, Table

ROUNDS = 15


def highstate_return(states=480):
    results = {
        f"file_|-config_{n}_|-/etc/app/conf.d/{n}.conf_|-managed": {
            "name": f"/etc/app/conf.d/{n}.conf",
            "changes": {"diff": f"--- \n+++ \n@@ -1 +1 @@\n-old {n}\n+new {n}\n"} if n % 3 else {},
            "result": True,
            "comment": f"File /etc/app/conf.d/{n}.conf is in the correct state, with mode 0644",
            "__sls__": f"app.config.part{n % 20}",
            "__run_num__": n,
            "start_time": f"12:00:{n % 60:02}.{n:06}",
            "duration": n / 7,
            "__id__": f"config_{n}",
        }
        for n in range(states)
    }
    return {"cmd": "_return", "id": "web", "jid": "1" * 20, "retcode": 0, "return": results}


def cost(function, argument, count):
    """Return the CPU seconds of one call, with the garbage collector on as in a daemon."""
    call = functools.partial(function, argument)
    return timeit.timeit(call, "gc.enable()", time.process_time, count, {"gc": gc}) / count


def main():
    loaders = {
        STOCK: salt.payload.loads,
        OURS: _codec.faster_loads(salt.payload),
        "msgpack": msgpack.unpackb,
        "msgspec": msgspec.msgpack.Decoder().decode,
    }
    dumpers = {
        STOCK: salt.payload.dumps,
        OURS: _codec.faster_dumps(salt.payload),
        "msgpack": msgpack.packb,
        "msgspec": msgspec.msgpack.Encoder().encode,
    }
    large = highstate_return()
    small = {"cmd": "_file_hash", "path": "app/init.sls", "saltenv": "base", "tok": "t" * 256}
    for thing in (large, small):
        message = salt.payload.dumps(thing)
        assert dumpers[OURS](thing) == message
        assert all(loads(message) == thing for loads in loaders.values())
        assert all(salt.payload.loads(dumps(thing)) == thing for dumps in dumpers.values())

    message = salt.payload.dumps(large)
    what = f"a {len(message) // 1000} kB highstate return"
    rows = [
        (f"`loads` of {what}", 4, loaders, message, 30),
        (f"`dumps` of {what}", 1.5, dumpers, large, 100),
        ("`loads` of a small request", None, loaders, salt.payload.dumps(small), 3000),
        ("`dumps` of a small request", None, dumpers, small, 3000),
    ]
    table = Table("The codec, in CPU time", {work: target for work, target, *_ in rows})
    for work, _, functions, argument, count in rows * ROUNDS:
        for side, function in functions.items():
            table.record(work, side, cost(function, argument, count))
    table.print()


if __name__ == "__main__":
    main()
