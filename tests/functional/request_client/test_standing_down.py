"""Salt's own client runs when the part is off or cannot run."""

import json

import pytest

from tests.support.requests import (
    run_script,
)

#: For each case: the hotpath setting, and what is changed before our package is imported.
CASES = (
    (None, ""),
    ("request_client", "sys.modules['saltext.hotpath._native'] = None"),
    ("request_client", "RequestClient.drain = lambda self: None"),
    ("request_client", "salt.minion.Minion.connect_master = lambda self, why: None"),
    ("request_client", "salt.minion.MinionBase.eval_master = lambda self, how: None"),
    ("request_client", "salt.channel.client.AsyncPubChannel.connect = lambda self, to: None"),
)


@pytest.fixture(scope="module")
def results():
    """Send a request in each case, in a process of its own, and check that stock served it."""
    script = """
        import json, logging, multiprocessing, sys
        import salt.minion
        from salt.transport.zeromq import RequestClient

        def run_case(case):
            hotpath, change = case
            warnings = []
            handler = logging.Handler(logging.WARNING)
            handler.emit = lambda record: warnings.append(record.getMessage())
            logging.getLogger("saltext.hotpath").addHandler(handler)
            exec(change)
            from saltext.hotpath import _monitoring
            from tests.support.requests import Loop, Peer, send_until_answered

            with Loop() as loop, Peer() as peer:
                for _ in range(2):
                    client = loop.client(peer.uri, hotpath=hotpath)
                    assert type(client) is RequestClient
                    send_until_answered(loop, client, "load")
                    client.close()
            loaded = sys.modules.get("saltext.hotpath._native") is not None
            return loaded, warnings, _monitoring.check_parts({"hotpath": hotpath})["request_client"]

        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            print(json.dumps(pool.map(run_case, json.loads(sys.argv[1]), chunksize=1)))
    """
    return run_script(script, json.dumps(CASES))


def test_with_the_part_off_the_native_module_is_not_loaded(results):
    loaded, warnings, status = results[0]
    assert (loaded, warnings, status["state"]) == (False, [], "off")


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (1, "the native module cannot be loaded"),
        (2, "RequestClient.drain is new"),
        (3, "connect_master takes (self, why)"),
        (4, "eval_master takes (self, how)"),
        (5, "AsyncPubChannel.connect takes (self, to)"),
    ],
)
def test_stock_runs_when_the_part_stands_down(results, case, cause):
    _, (warning,), status = results[case]
    assert status["state"] == "stood down"
    assert cause in warning
    assert cause in status["reason"]
