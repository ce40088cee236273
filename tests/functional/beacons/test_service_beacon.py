"""The service beacon under Salt's own `Beacon.process`. The services are entries in a dict."""

import pytest

from saltext.hotpath._beacons import registry
from tests.support.waiting import wait_for


@pytest.fixture
def services():
    return {"web": True, "db": True}


@pytest.fixture
def watch(ticker, services):
    def status(name, sig=None):
        return services[sig or name]

    def make(config, **settings):
        beacons = {"service": [{"services": config}]}
        return ticker(beacons, functions={"service.status": status}, **settings)

    return make


def states(minion):
    events = [event["data"] for event in minion.tick()]
    return [(data["service_name"], data[data["service_name"]]["running"]) for data in events]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"emitatstartup": False},
        {"onchangeonly": True},
        {"onchangeonly": True, "emitatstartup": False},
        {"onchangeonly": True, "uncleanshutdown": __file__},
        {"uncleanshutdown": "/no/such/file"},
    ],
)
def test_the_events_are_the_same_as_from_stock(watch, services, options):
    # Stock keeps its state in a module global, so each test needs its own service name.
    name = f"web {options}"
    stock, ours = (watch({name: dict(options)}, hotpath=on) for on in (False, True))
    for services[name] in (True, True, False, False, True):
        expected = repr(stock.tick()).replace(stock.opts["id"], ours.opts["id"])
        assert repr(ours.tick()) == expected


def test_settings_may_share_one_list_item(ticker):
    settings = {"beacon_module": "service", "services": {"web": {}}, "enabled": True}
    settings.update(interval=1, disable_during_state_run=True)
    minion = ticker({"named": [settings]}, functions={"service.status": lambda _: True})
    assert [states(minion) for _ in range(3)] == [[], [("web", True)], [("web", True)]]


def test_invalid_configs_get_the_same_message_as_from_stock(watch):
    stock, ours = (watch({}, hotpath=on).salt.beacons["service.validate"] for on in (False, True))
    for config in [{}, [{}], [{"services": ["web"]}], [{"services": {"web": None}}]]:
        assert not stock(config)[0]
        assert ours(config) == stock(config)
    for options in [{"delay": "soon"}, {"delay": float("nan")}, {"onchangeonly": "maybe"}]:
        is_valid, message = ours([{"services": {"web": options}}])
        assert not is_valid
        assert f"{next(iter(options))}: " in message


@pytest.mark.parametrize(("hotpath", "again"), [(False, [("web", True)]), (True, [])])
def test_only_stock_fires_again_after_a_refresh(watch, hotpath, again):
    minion = watch({"web": {"onchangeonly": True}}, hotpath=hotpath)
    assert states(minion) == [("web", True)]
    minion.refresh()
    assert states(minion) == again


def test_a_beacon_that_returns_to_the_config_does_not_fire_again(watch):
    minion = watch({"web": {"onchangeonly": True}})
    assert states(minion) == [("web", True)]
    beacons, minion.opts["beacons"] = minion.opts["beacons"], {}
    minion.tick()
    minion.opts["beacons"] = beacons
    assert states(minion) == []


def test_a_change_fires_once_across_a_refresh_with_its_delay_pending(watch, services):
    minion = watch({"web": {"onchangeonly": "true", "emitatstartup": False, "delay": "0.3"}})
    minion.tick()
    services["web"] = False
    assert states(minion) == []
    minion.refresh()
    assert wait_for(lambda: states(minion), "the delay to pass") == [("web", False)]
    assert states(minion) == []


def test_is_running_state_reports_every_stop(watch, services):
    minion = watch({"web": {"onchangeonly": True, "is_running_state": False}})
    seen = [states(minion) for services["web"] in (True, False, True, False)]
    assert seen == [[], [("web", False)], [], [("web", False)]]


def test_two_beacons_on_one_service_share_nothing(watch, services):
    minion = watch({"web": {"onchangeonly": True}})
    beacons = minion.opts["beacons"]
    beacons["second"] = [{"beacon_module": "hotpath_service"}, *beacons["service"]]
    for services["web"] in (True, False):
        assert sorted(event["tag"].split("/")[3] for event in minion.tick()) == sorted(beacons)


def test_a_failing_status_is_logged_once_and_silences_no_other(watch, services, caplog):
    minion = watch({"missing": {}, "alias": {"sig": "db"}})
    services["db"] = "4711"
    for _ in range(2):
        assert states(minion) == [("alias", True)]
    assert caplog.text.count("cannot get the status of 'missing'") == 1


def test_more_events_than_a_tick_holds_all_arrive(watch, services):
    services.update({f"service-{number}": True for number in range(3000)})
    minion = watch({name: {"onchangeonly": True} for name in services})
    ticks = minion.drain()
    assert len(ticks) > 1
    assert [event["data"]["service_name"] for events in ticks for event in events] == list(services)


def test_a_wildcard_with_more_matches_than_a_batch_holds_is_split(watch, services):
    services["all*"] = {f"service-{number}".ljust(100, "x"): True for number in range(3000)}
    minion = watch({name: {"onchangeonly": True} for name in ("all*", "web")})
    *fragments, last = (event["data"] for events in minion.drain() for event in events)
    matches = [item for fragment in fragments for item in fragment["all*"]["running"].items()]
    assert matches == list(services["all*"].items())
    assert last["service_name"] == "web"


def test_an_event_that_no_tick_can_hold_is_logged_and_blocks_no_other(watch, services, caplog):
    services["x" * 70_000] = True
    minion = watch({"x" * 70_000: {}, "web": {}})
    assert states(minion) == [("web", True)]
    assert "too large to send" in caplog.text
    assert registry.for_minion(minion.opts).running["service"].describe()["overflows"] == 1


def test_changes_wait_while_the_master_is_away_and_repeats_do_not(watch, services):
    minion = watch({"web": {"onchangeonly": True}, "db": {}})
    delivery = registry.for_minion(minion.opts).delivery
    delivery.set_connected(True)
    delivery.set_connected(False)
    assert [states(minion) for services["web"] in (True, False, True)] == [[], [], []]
    delivery.set_connected(True)
    assert states(minion) == [("web", True), ("db", True), ("web", False), ("web", True)]
