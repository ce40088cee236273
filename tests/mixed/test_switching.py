"""Every part is switched on, off and on again, with the same cache and keys throughout."""

from pathlib import Path

import pytest
import salt.loader

from saltext.hotpath import config
from tests.mixed.site import Site, is_patched


def keys_of(*nodes):
    """Return the key pairs of `nodes`, and the keys that they trust."""
    files = [path for node in nodes for path in (node.root / "pki").rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files}


@pytest.mark.timeout(900)
def test_on_off_and_on_again(scratch):
    site = Site(scratch)
    master = site.master(
        "master",
        auto_accept=False,
        # Only gitfs and winrepo get our provider. Pillar keeps stock's cache, under our locks.
        git_pillar_provider="gitpython",
        winrepo_dir_ng=str(scratch / "winrepo"),
        winrepo_remotes_ng=[site.states.url],
    )
    minion = site.minion("minion", master)
    keys, jobs = None, {}

    for release, is_on in [("switched-on", True), ("switched-off", False), ("back-on", True)]:
        site.publish(release)
        master.configure(hotpath=is_on)
        minion.configure(hotpath=is_on)
        with master, minion:
            assert is_patched(master) is is_patched(minion) is is_on
            jobs[release] = site.assert_deploys(master, [minion])
            parts = minion.ask("hotpath.status")["parts"]
            states = {part: parts[part]["state"] for part in config.PARTS}
            assert states == dict.fromkeys(config.PARTS, "on" if is_on else "off")

        (checkout,) = master.run("winrepo.update_git_repos").values()
        assert release in Path(checkout, "site.sls").read_text()
        assert (master.root / "cache/hotpath").is_dir(), "our provider has served"
        keys = keys or keys_of(master, minion)
        assert keys_of(master, minion) == keys

    # Stock code must be able to read the job cache, whether or not hotpath was on for a job.
    returners = salt.loader.returners({**master.opts, "hotpath": False}, {})
    for release, job in jobs.items():
        assert release in str(returners["local_cache.get_jid"](job)[minion.id])
