"""What ``hotpath.doctor rollback=True`` says about a config, checked against stock Salt."""

import copy
import logging
import re

import pytest
import salt.beacons
import salt.beacons.service
import salt.utils.gitfs
import yaml

from saltext.hotpath._monitoring import doctor
from tests.support.daemons import Master, Minion
from tests.unit.test_docs import yaml_blocks

REFUSES, DIFFERS = "stock_refuses", "stock_differs"
MASK = {"mask": ["create"]}
URL = "https://127.0.0.1:9/states.git"


def rollback_findings(node, pillar=None):
    result = doctor.examine(node.opts, pillar or {}, rollback=True)
    assert result["retcode"] == any(finding["check"] == REFUSES for finding in result["findings"])
    return [(finding["check"], finding["message"]) for finding in result["findings"]]


def assert_only(findings, check, phrase):
    assert [name for name, _ in findings] == [check], findings
    assert phrase in findings[0][1]


def stock_fails_on(minion, beacons, caplog):
    """Run stock's beacons for two ticks, and return whether they raise, log or return an error."""
    caplog.clear()
    beacon_manager = salt.beacons.Beacon(minion.opts, {"service.status": lambda name: True})
    try:
        events = [
            event for _ in "12" for event in beacon_manager.process(copy.deepcopy(beacons), {})
        ]
    except TypeError:
        return True
    finally:
        for name, context in list(beacon_manager.beacons.pack["__context__"].items()):
            if name.endswith(".notifier"):
                context.stop()
    has_logged = any(record.levelno >= logging.WARNING for record in caplog.records)
    return has_logged or any("error" in event for event in events)


def files(options, path="/"):
    return {"inotify": [{"files": {path: options}}]}


def services(options):
    return {"service": [{"services": {"web": options}}]}


@pytest.mark.parametrize(
    ("beacons", "check", "phrase"),
    [
        ({"a": [{"beacon_module": "hotpath_inotify"}, {"files": {"/": MASK}}]}, REFUSES, "lacks"),
        ({"hotpath_service": [{"services": {"web": {}}}]}, REFUSES, "hotpath_service"),
        (files({}), REFUSES, "must contain mask"),
        (files({"mask": "create"}), REFUSES, "mask must be list"),
        (files({"mask": ["IN_CREATE"]}), REFUSES, "invalid mask"),
        (files({**MASK, "exclude": ["*.swp"]}), REFUSES, "*.swp"),
        ({"inotify": [{"files": {"/": MASK}}, {"interval": "5"}]}, REFUSES, "interval: '5'"),
        (services(None), REFUSES, "list of dictionaries"),
        (services({"onchangeonly": True, "delay": "1"}), REFUSES, "delay: '1'"),
        (files(MASK, "/etc/*.conf"), DIFFERS, "wildcard"),
        (files({**MASK, "coalesce": True}), DIFFERS, "coalesce"),
        (files({**MASK, "exclude": "/tmp"}), DIFFERS, "not in a list"),
        (files({**MASK, "exclude": ["tmp"]}), DIFFERS, "'tmp'"),
        ({"inotify": [{"files": {"/": MASK}}, {"enabled": "false"}]}, DIFFERS, "enabled"),
        (services({"emitatstartup": "no"}), DIFFERS, "emitatstartup"),
        (services({"sig": "web"}), DIFFERS, "sig"),
    ],
)
def test_a_beacon_config_is_judged_as_stock_treats_it(scratch, caplog, beacons, check, phrase):
    minion = Minion(scratch, hotpath=True, beacons=beacons)
    assert_only(rollback_findings(minion), check, phrase)
    minion.configure(beacons={})
    assert_only(rollback_findings(minion, {"beacons": beacons}), check, "in the pillar")

    minion.configure(hotpath=False)
    if "hotpath" not in str(beacons):
        salt.beacons.service.LAST_STATUS.clear()
        assert stock_fails_on(minion, beacons, caplog) == (check == REFUSES)


def test_settings_that_share_a_list_item_with_the_interval(scratch):
    minion = Minion(scratch, beacons={"inotify": [{"files": {"/": MASK}, "interval": 5}]})
    assert_only(rollback_findings(minion), REFUSES, "list item of interval")


def test_the_config_on_disk_counts_and_not_the_daemons(scratch):
    minion = Minion(scratch, beacons=files({}))
    opts = minion.opts
    del minion.config["beacons"]
    minion.configure()
    assert doctor.examine(opts, {}, rollback=True) == {"findings": [], "retcode": 0}


def gitfs(*options, url=URL, **config):
    remote = {url: list(options)} if options else url
    return {"fileserver_backend": ["gitfs"], "gitfs_remotes": [remote], **config}


@pytest.mark.parametrize(
    ("config", "check", "phrase"),
    [
        (gitfs(gitfs_provider="Hotpath"), REFUSES, "gitfs_provider is hotpath"),
        (gitfs({"user": "me"}), REFUSES, "Missing parameters: password"),
        ({"ext_pillar": [{"git": [{f"main {URL}": [{"saltenv": []}]}]}]}, REFUSES, "'saltenv'"),
        (gitfs({"base": "HEAD"}), DIFFERS, "follows HEAD"),
        ({"ext_pillar": [{"git": [f"{'a' * 40} {URL}"]}]}, DIFFERS, "a" * 40),
        (gitfs(gitfs_root="/salt"), DIFFERS, "slash"),
        (gitfs({"ssl_verify": "false"}), DIFFERS, "ssl_verify"),
        (gitfs(url="ssh://git@127.0.0.1:9/states.git"), DIFFERS, "known_hosts"),
        (gitfs(hotpath_git_submodules=True), DIFFERS, "submodules"),
        ({"schedule": {"m": {"function": "hotpath.metrics"}}}, DIFFERS, "scheduled job m"),
        ({"reactor": [{"salt/hotpath/*": ["/r.sls"]}]}, DIFFERS, "never fires"),
    ],
)
def test_a_master_config_that_stock_would_not_accept_is_reported(scratch, config, check, phrase):
    assert_only(rollback_findings(Master(scratch, hotpath=True, **config)), check, phrase)


def test_an_option_is_refused_only_by_a_salt_that_lacks_it(scratch):
    findings = rollback_findings(Master(scratch, hotpath=True, **gitfs({"depth": 5})))
    if "gitcli" in salt.utils.gitfs.GIT_PROVIDERS:
        assert findings == []
    else:
        assert_only(findings, REFUSES, "'depth'")


def test_each_refused_remote_is_listed_without_its_secrets(scratch, caplog):
    remotes = [
        {"https://me:hunter2@127.0.0.1:9/a.git": [{"colour": "red"}]},
        URL,
        {"ssh://git@127.0.0.1:9/b.git": [{"pubkey": __file__}, {"privkey": "PASTED hunter3"}]},
    ]
    master = Master(scratch, fileserver_backend=["gitfs"], gitfs_remotes=remotes)
    findings = rollback_findings(master)
    assert [check for check, _ in findings] == [REFUSES, REFUSES]
    assert "hunter" not in str(findings) + caplog.text
    assert not (scratch / "cache" / "gitfs").exists()


def test_stock_accepts_the_manuals_examples_except_for_our_module_names(scratch):
    blocks = [param.values[0] for param in yaml_blocks()]
    examples = [
        block for block in blocks if re.search(r"(?m)^(beacons|\w+_remotes|ext_pillar):", block)
    ]
    assert examples
    for config in map(yaml.safe_load, examples):
        node = (Minion if "beacons" in config else Master)(scratch, **config)
        assert [
            finding
            for finding in rollback_findings(node)
            if "which stock Salt lacks" not in finding[1]
        ] == []
