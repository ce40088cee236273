"""Which of our modules a minion loads. Each costs its start-up about a quarter of a millisecond."""

import pytest

from tests.support.beacons import inotify_descriptors
from tests.support.daemons import Minion
from tests.support.waiting import wait_for

LISTER = """
import sys

def loaded():
    prefix = "saltext.hotpath."
    return [name[len(prefix):] for name in list(sys.modules) if name.startswith(prefix)]
"""


def package(name, *modules):
    return {name, *(f"{name}.{module}" for module in modules)}


#: Salts differ in what they import, so a minion may have only some of these.
HOOKS = package(
    "_hooks",
    *("_imports", "_seams", "_shape", "loader_files", "codec", "codec_payload"),
    *("beacon_jobs", "beacon_minion", "beacon_names", "beacon_ticks"),
    *("request_client", "request_client_backoff"),
    *("request_client_key", "request_client_sign_in", "request_client_zeromq"),
    *("git_commit_saltenv", "git_file_client", "git_locks"),
    *("git_grains_sync", "git_pillar_errors", "git_provider", "git_runners"),
    *("monitoring_beacon_config", "monitoring_daemons", "monitoring_git_fetches"),
    "pillar_file_list",
)
ALWAYS = {
    *("config", "_files", "_log_once"),
    *package("_git", "scope", "selection"),
    *package("_core", "compat", "daemon", "parts", "procfs", "store"),
    *package("_monitoring", "recorder"),
}
PARTS = {
    *("_native", "_codec"),
    *("_review", "_hooks._review_policy"),
    "_core.saved_config",
    *package("_beacons", "base", "common_settings", "delivery", "registry"),
    *package("_beacons", "batches", "journal", "masters", "shutdown"),
    *package("_beacons", "inotify", "inotify_config"),
    *package("_beacons", "configured", "sources", "supervisor"),
    *package("_request_client", "clients", "drivers", "options", "outcomes"),
}


@pytest.mark.parametrize(("is_on", "expected"), [(False, ALWAYS), (True, ALWAYS | PARTS)])
def test_a_minion_loads_only_what_it_runs(stock_master, scratch, is_on, expected):
    (scratch / "modules").mkdir()
    (scratch / "modules" / "lister.py").write_text(LISTER)
    minion = Minion(
        scratch / f"loads-{is_on}",
        stock_master,
        hotpath=is_on,
        module_dirs=[str(scratch)],
        beacons={"inotify": [{"files": {str(scratch / "modules"): {"mask": ["delete"]}}}]},
    )
    with minion:
        wait_for(lambda: inotify_descriptors(minion.loop_pid), "the beacon")
        assert set(minion.ask("lister.loaded")) - HOOKS == expected
