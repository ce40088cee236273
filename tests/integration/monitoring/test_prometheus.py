"""A real Prometheus scrapes a master under a herd, and answers the examples' queries."""

import functools
import json
import re

import pytest

from saltext.hotpath._monitoring import metrics
from tests.support.daemons import Minion, scratch_folder
from tests.support.fleet import Fleet, PillarMaster, receive, stuck_workers
from tests.support.git import Repository
from tests.support.monitoring import samples, status
from tests.support.prometheus import alert_rules, dashboard_queries, promtool, scraping
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

HERD = 12
WORKERS = 3
PILLARS = 'hotpath_broker_command_run_seconds_count{command="_pillar"}'

until = functools.partial(wait_for, timeout=180, interval=0.5)


@pytest.fixture(scope="module")
def root():
    with scratch_folder() as folder:
        yield folder


@pytest.fixture(scope="module")
def master(root):
    git = {
        "fileserver_backend": ["roots", "gitfs"],
        "gitfs_remotes": [Repository(root / "states", {"motd": "hello"}).url],
    }
    with PillarMaster(root / "master", hotpath=True, worker_threads=WORKERS, **git) as master:
        assert "stood down" not in str(status(master)["parts"])
        (master.pillar / "top.sls").write_text("base: {'*': [common]}")
        (master.pillar / "common.sls").write_text("name: {{ opts.id }}")
        yield master


@pytest.fixture(scope="module")
def minion(root, master):
    (root / "watched").mkdir()
    beacons = {"inotify": [{"files": {str(root / "watched"): {}}}]}
    with Minion(root / "minion", master, hotpath=True, beacons=beacons) as minion:
        yield minion


@pytest.fixture(scope="module")
def prometheus(root, master, minion):
    """A Prometheus that has seen the master before a herd, backed up by it, and after it."""
    pages = {
        node.role: functools.partial(metrics.export, node.opts, None) for node in (master, minion)
    }
    with scraping(root / "prometheus", **pages) as prometheus, Fleet(root / "f", master) as fleet:
        members = [fleet.sign_in(f"member-{number}") for number in range(HERD)]
        ((_, before),) = until(lambda: prometheus.query(f"{PILLARS} > 0"), "the first scrape")
        with stuck_workers(master, members[0], status(master)["broker"]["workers"]):
            waiting = [fleet.send(member.pillar_request()) for member in members]
            queued = 'hotpath_broker_command_queued_requests{command="_pillar"} > 0'
            until(lambda: prometheus.query(queued), "the queue to be scraped")
        for member, socket in zip(members, waiting):
            assert member.read_pillar(receive(socket))["for"] == member.id
        until(lambda: prometheus.query(f"{PILLARS} >= {before + HERD}"), "the herd to be scraped")
        yield prometheus


def test_each_query_of_the_dashboard_has_data_with_the_labels_of_its_legend(prometheus):
    for query in dashboard_queries():
        found = until(functools.partial(prometheus.query, query["expr"]), query["expr"])
        in_legend = set(re.findall(r"\{\{(\w+)\}\}", query.get("legendFormat", "")))
        assert all(in_legend <= labels.keys() for labels, _ in found), query


def test_the_rules_are_evaluated_and_their_metrics_are_scraped(prometheus):
    def are_healthy():
        groups = json.loads(prometheus.get("/api/v1/rules")[1])["data"]["groups"]
        return {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}

    until(are_healthy, "the rules to be evaluated")
    named = set(re.findall(r"hotpath_\w+", str([rule["expr"] for rule in alert_rules()])))
    # This master has no signers, and holds a lock only for a moment.
    for name in named - {"hotpath_git_remote_refused_refs", "hotpath_git_lock_age_seconds"}:
        until(functools.partial(prometheus.query, name), name)


def test_the_histograms_are_consistent_and_name_no_minion(prometheus, master):
    text = metrics.export(master.opts, None)
    promtool("check", "metrics", stdin=text)
    assert "member-" not in text
    found = samples(text)

    def of_pillars(name):
        series = found[f"hotpath_broker_command_{name}"]
        return [sample.value for sample in series if sample.labels["command"] == "_pillar"]

    for time in ("wait", "run"):
        buckets = of_pillars(f"{time}_seconds_bucket")
        assert buckets == sorted(buckets)
        assert buckets[0] < buckets[-1] == of_pillars(f"{time}_seconds_count")[0] >= HERD
        assert of_pillars(f"{time}_seconds_sum")[0] > 0


def test_the_summary_shows_every_section_of_a_real_status(prometheus, master):
    shown = master.shell("salt-run", "hotpath.status").stdout
    for start in ("master: running", "Broker ", "Pillar ", "Events ", "_pillar ", "file://"):
        assert re.search(f"(?m)^{start}", shown), shown
    assert "Cannot summarize" not in shown
