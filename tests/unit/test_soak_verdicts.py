"""Each of the soak's checks can fail, and tolerates no more than it should."""

import random

import pytest

from tests.soak import faults, verdicts
from tests.soak.journal import Journal
from tests.soak.site import PILLAR_FILES, PILLARS


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


def change(journal, name, made, sent=None, arrived=()):
    """Journal a file change: when it was made, when it was sent, and each time that it arrived."""
    journal.write("change", at=made, minion="web", change=name)
    if sent is not None:
        journal.write("batch", at=sent, minion="web", changes=[name])
    for at in arrived:
        journal.write("event", at=at, minion="web", change=name)


def fault(journal, began, ended_at, cut_off=("web",), ended=(), kind="kill_broker"):
    journal.write("fault", at=ended_at, began=began, cut_off=cut_off, ended=ended, kind=kind)


@pytest.mark.parametrize(
    ("made", "sent", "arrived", "failure"),
    [
        pytest.param(1, 2, [3], None, id="arrived"),
        pytest.param(1, 2, [], "lost", id="lost long before"),
        pytest.param(1, None, [], "lost", id="never sent"),
        pytest.param(1, 2, [3, 4], "repeated", id="repeated long before"),
        pytest.param(8, 9, [], None, id="lost in flight"),
        pytest.param(8, 9, [9.5, 25], None, id="repeated in flight"),
        pytest.param(9, None, [], "lost", id="waiting when the fault struck"),
        pytest.param(11, 12, [], "lost", id="made while the master was away"),
        pytest.param(11, 12, [25], None, id="late"),
        pytest.param(11, 20.1, [21, 25], None, id="repeated as the minion resumes"),
        pytest.param(11, 20.1, [], "lost", id="lost as the minion resumes"),
        pytest.param(21, 22, [23, 24], "repeated", id="repeated afterwards"),
    ],
)
def test_a_fault_excuses_only_changes_that_were_in_flight(journal, made, sent, arrived, failure):
    change(journal, "usual", 5, 6, [7])
    change(journal, "tested", made, sent, arrived)
    fault(journal, 10, 20)
    assert verdicts.changes(journal).failures == ([f"{failure}: tested"] if failure else [])


def test_a_fault_excuses_one_batch_and_only_of_a_minion_that_it_cut_off(journal):
    change(journal, "first", 8, 9, [21, 22])
    change(journal, "second", 11, 12, [23, 24])
    change(journal, "third", 28, 29, [])
    fault(journal, 10, 20)
    fault(journal, 30, 40, cut_off=["db"])
    assert verdicts.changes(journal).failures == ["repeated: second", "lost: third"]


def test_an_overflow_covers_only_the_changes_around_it(journal):
    change(journal, "before", 1)
    change(journal, "repeated before", 1, 1, [1.5, 1.6])
    change(journal, "last to fit", 2, 10, [11])
    change(journal, "dropped", 3)
    journal.write("event", at=11, minion="web", change="IN_Q_OVERFLOW /watched")
    for at in (12, 14, 16):
        change(journal, f"later {at}", at, at, [at])
    change(journal, "after", 15)
    verdict = verdicts.changes(journal)
    assert verdict.failures == ["lost: before", "repeated: repeated before", "lost: after"]
    assert verdict.figures["Covered by an overflow event"] == "1"


@pytest.mark.parametrize(
    ("found", "is_whole"),
    [
        ([7] * PILLAR_FILES, True),
        ([7] * (PILLAR_FILES - 1) + [8], False),
        ([7], False),
        ([], False),
    ],
)
def test_a_pillar_must_come_from_one_commit(journal, found, is_whole):
    versions = {PILLARS[0]: [3] * PILLAR_FILES, PILLARS[1]: found}
    journal.write("pillar", minion="web", versions=versions)
    assert bool(verdicts.pillars(journal).failures) != is_whole


def test_a_push_is_served_once_a_highstate_of_each_minion_shows_it(journal):
    def highstate(minion, version, failure=None):
        fields = {"function": "state.highstate", "versions": {"states": [version]}}
        journal.write("job", minion=minion, failure=failure, **fields)
        return len(verdicts.pushes(journal).failures)

    for minion in ("web", "db"):
        journal.write("change", minion=minion, change="any")
    journal.write("push", repository="states", version=2)
    assert highstate("web", 1) == 2
    assert highstate("web", 2, failure="no") == 2
    assert highstate("web", 2) == 1
    assert highstate("db", 2) == 0


def test_each_request_during_a_fault_must_be_served(journal):
    journal.write("probe", fault="a full disk", what="a pillar", is_served=True)
    assert not verdicts.probes(journal).failures
    journal.write("probe", fault="a full disk", what="a file", is_served=False)
    assert verdicts.probes(journal).failures == ["a file was not served beside a full disk"]


def test_a_process_may_only_die_of_a_fault(journal):
    for pid in (1, 2, 3):
        journal.write("sample", pid=pid, name="worker", gauges={})
    fault(journal, 10, 20, ended=[1])
    journal.write("survivors", pids=[2])
    journal.write("trouble", what="waited in vain")
    assert verdicts.daemons(journal).failures == ["waited in vain", "the worker 3 died by itself"]


@pytest.mark.parametrize(
    ("gauge", "minutes", "value_at", "is_flat"),
    [
        pytest.param("MiB of memory", 30, lambda m: 60 + min(m, 5) * 8, True, id="warm-up"),
        pytest.param("MiB of memory", 30, lambda m: 60 + 9 * (m > 20), True, id="one step"),
        pytest.param("MiB of memory", 30, lambda m: 60 + m / 2, False, id="half a MiB a minute"),
        pytest.param("MiB of memory", 2, lambda m: 60 + m * 60, False, id="a MiB a second"),
        pytest.param("descriptors", 30, lambda m: 40 + m % 5 * 4, True, id="garbage"),
        pytest.param("descriptors", 30, lambda m: 40 - 9 * (m % 7 < 1), True, id="outages"),
        pytest.param("descriptors", 30, lambda m: 40 + m // 1, False, id="one a minute"),
        pytest.param("descriptors", 30, lambda m: 40 + 50 * (m > 14), False, id="many at once"),
        pytest.param("threads", 30, lambda m: 7 + m // 3, False, id="one in three minutes"),
        pytest.param("inotify handles", 2, lambda m: 1 + m // 0.5, False, id="one a refresh"),
    ],
)
def test_only_a_leak_fails_the_resource_check(journal, gauge, minutes, value_at, is_flat):
    for at in range(0, minutes * 60, 2):
        journal.write("sample", at=at, pid=1, name="minion", gauges={gauge: value_at(at / 60)})
    assert bool(verdicts.resources(journal).failures) != is_flat


def test_a_run_in_which_nothing_happened_fails(journal):
    passed = [verdict.claim for verdict in verdicts.judge(journal) if not verdict.failures]
    assert passed == ["No daemon needed help"]


@pytest.mark.parametrize("seconds", [1, 120, 1800])
def test_every_plan_has_each_kind_of_fault(seconds):
    for seed in range(20):
        plan = faults.plan(random.Random(seed), seconds)
        assert {planned.kind for planned in plan if planned.is_required} == set(faults.KINDS)
        assert plan == faults.plan(random.Random(seed), seconds)
        assert all(one.due < next_.due < seconds for one, next_ in zip(plan, plan[1:]))
