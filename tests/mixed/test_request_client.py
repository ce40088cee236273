"""Our client in the newest Salt, with a master of the oldest Salt that it can sign in to."""

from tests.support.daemons import Master, Minion
from tests.support.salts import bin_of
from tests.support.waiting import wait_for

LOGGING_CLIENTS = {
    "hotpath": True,
    "log_level_logfile": "debug",
    "log_granular_levels": {"salt": "warning"},
}


def test_a_new_patched_minion_of_an_old_stock_master(scratch):
    master = Master(scratch / "master")
    master.bin = bin_of("3006")
    minion = Minion(
        scratch / "minion", master, **LOGGING_CLIENTS, startup_states="sls", sls_list=["greet"]
    )
    greeting = scratch / "greeting"
    master.set_pillar(minion, {"greeting": "hello"})
    (master.states / "greet.sls").write_text(
        f"{greeting}: {{file.managed: [contents_pillar: greeting]}}"
    )

    with master:
        # `start` would listen to the master's event bus, which only the same Salt version can read.
        minion.spawn()
        try:
            wait_for(lambda: greeting.exists() and greeting.read_text(), "the state to run", 200)
            assert master.cli("salt", "-t60", minion.id, "test.ping") == {minion.id: True}
        finally:
            minion.stop()
    assert greeting.read_text() == "hello\n"
    assert "Using the hotpath request client" in minion.log()
