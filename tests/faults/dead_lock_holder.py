"""A master's git updater is killed while it holds its lock. Does pillar ever update again?"""

import time

from tests.support.daemons import Master
from tests.support.git import Repository, git, pillar_files
from tests.support.git_locks import BRANCH, Stall, kill_all
from tests.support.waiting import wait_for

#: What the master logs when it skips an update, and when git refuses one.
FAILURES = ("Update lock file is present", "Exception caught while fetching")
ENOUGH_FAILURES = 3

PILLAR = "Pillar after a git updater is killed"
FAILED = "Git updates that failed after the kill"
DELAY = "Seconds from the kill to the next commit"


def play(folder, hotpath, progress):
    upstream = Repository(folder / "pillar.git", pillar_files(version="stale"))
    master = Master(
        folder / "master",
        hotpath=hotpath,
        ext_pillar=[{"git": [f"master {upstream.url}"]}],
        git_pillar_provider="gitpython",
        git_pillar_update_interval=1,
        loop_interval=1,
    )
    cache = master.root / "cache" / "git_pillar"

    def failures():
        return sum(map(master.log().count, FAILURES))

    progress("Starting a master whose pillar comes from git")
    with master:
        (ref,) = wait_for(lambda: list(cache.glob(f"*/_/.git/{BRANCH}")), "the first fetch")
        git_dir = ref.parents[3]

        progress("Killing its updater, and git with it, in the middle of a fetch")
        stall = Stall(git_dir)
        commit = upstream.commit(pillar_files(version="current"))
        git_pids = stall.wait()
        (lock,) = cache.glob("work/*/_/update.lk")
        earlier = failures()
        kill_all([int(lock.read_text().split()[0]), *git_pids])
        killed = time.monotonic()

        def arrived():
            return git(git_dir, "rev-parse", BRANCH) == commit

        progress("Waiting for the master to restart the updater and try again")
        wait_for(
            lambda: arrived() or failures() - earlier >= ENOUGH_FAILURES, "an update", interval=0.2
        )
        delay = round(time.monotonic() - killed, 1) if arrived() else "never"
        failed = failures() - earlier
        pillar = master.run("pillar.show_pillar")
    return {PILLAR: pillar["version"], FAILED: failed, DELAY: delay}
