"""The rate limit on what a worker logs about clients that have not signed in."""

import logging

import pytest

from saltext.hotpath._broker.throttle import LogThrottle
from tests.support.logs import warnings_of

log = logging.getLogger("salt.some.module")


@pytest.fixture
def timers():
    return []


@pytest.fixture
def throttle(timers):
    throttle = LogThrottle(lambda *timer: timers.append(timer))
    yield throttle
    throttle.stop()


def test_every_message_is_logged_or_counted(throttle, timers, caplog):
    throttle.start()
    for number in range(100):
        log.warning("Bad key for %s", number)
        log.error("Bad password for %s", "root")
    log.error("Bad password for %s", "eve")
    throttle.stop()
    ((_, log_summary),) = timers
    log_summary()
    assert sorted(warnings_of(caplog, log.name)) == [
        *(f"Bad key for {number}" for number in range(5)),
        *(f"Bad password for {user}" for user in ("eve", "root", "root")),
    ]
    assert warnings_of(caplog, "saltext") == [
        "This worker held back 95 more messages like 'Bad key for 99'",
        "This worker held back 98 more messages like 'Bad password for root'",
    ]


def test_a_flood_of_one_exception_hides_no_other(throttle, caplog):
    throttle.start()
    for error in [TypeError("nonsense")] * 10 + [OSError("No space left on device")]:
        log.error("Some exception", exc_info=error)
    throttle.log_summary()
    assert "OSError: No space left on device" in caplog.text
    (count,) = warnings_of(caplog, "saltext")
    assert count.endswith("8 more messages like 'Some exception (TypeError)'")


def test_summaries_are_rate_limited_too(throttle, timers):
    for _ in range(2):
        for _ in range(10):
            throttle.start()
            log.warning("Again")
            throttle.stop()
        timers[-1][1]()
    first, second = (pause for pause, _ in timers)
    assert first == 5 < second


def test_a_peers_payload_is_truncated_and_not_used_as_a_format_string(throttle, caplog):
    throttle.start()
    log.error("Payload was: %s", "%s" * 500_000)
    (message,) = warnings_of(caplog, log.name)
    assert message.startswith("Payload was: %s%s")
    assert len(message) < 1100


def test_nothing_is_limited_after_stop(throttle, caplog):
    throttle.start()
    throttle.stop()
    for _ in range(20):
        log.error("A pillar failed")
    assert len(warnings_of(caplog, log.name)) == 20
