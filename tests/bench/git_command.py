"""Compares the transport ``git`` with stock's GitPython and gitcli, which run ``git`` too.

Usage: python -m tests.bench.git_command [ROUNDS [FRACTION]]

The scenarios are those of `git_provider`. With a FRACTION such as 0.1, they have fewer remotes and
files, which serves only to try the benchmark out.
"""

import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import salt.utils.gitfs

from tests.bench import git_provider as rows
from tests.bench.git_common import compare_sides
from tests.bench.table import OURS
from tests.support.daemons import scratch_folder
from tests.support.git import PROVIDERS

TARGETS = {
    **{work: rows.TARGETS[work] for work in (rows.LIST, rows.COLD, rows.WARM, rows.PILLAR)},
    rows.UPDATE: 4,
}


def as_the_site(provider, group, folder, opts):
    """Run `group` where stock would pick `provider`."""
    salt.utils.gitfs.PYGIT2_VERSION = None
    if provider == "gitcli":
        salt.utils.gitfs.GITPYTHON_VERSION = None
    return group(folder, opts)


def compare(scenario, provider, rounds):
    def measure(side):
        opts = {"hotpath": ["git_provider"] if side == OURS else False}
        for group in (scenario.listing, scenario.first_remote, scenario.updating, scenario.pillar):
            fork = multiprocessing.get_context("fork")
            with scratch_folder() as folder, ProcessPoolExecutor(1, fork) as pool:
                samples = pool.submit(as_the_site, provider, group, folder, opts).result()
            for sample in (sample for sample in samples if sample.work in TARGETS):
                count = scenario.served if sample.work in (rows.COLD, rows.WARM) else 1
                yield sample._replace(seconds=sample.seconds / count)

    compare_sides(f"The transport git beside {provider}", TARGETS, measure, rounds)


def main(rounds=3, fraction=1):
    logging.root.setLevel(logging.WARNING)  # As in a daemon.
    with rows.running_scenario(float(fraction)) as scenario:
        for provider in PROVIDERS:
            if provider != "pygit2":
                compare(scenario, provider, int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:3])
