"""A herd of minions asks a real master for the pillar of `tests.bench.pillar`, all at once.

``python -m tests.bench.pillar_herd [MINIONS [SCALE]]``. The minions have signed in, and wait for as
long as it takes, so stock wastes no render.
"""

import resource
import sys
import time

import salt.version

from tests.bench.pillar import SLS_FILES, site
from tests.bench.table import SIDES, Table
from tests.support import pillar_site
from tests.support.daemons import scratch_folder
from tests.support.fleet import receive

WORKERS = 5
#: Seconds that the last minion may have to wait.
PATIENCE = 3600


def serve(running, count, sls_files):
    """Return the seconds until the last of `count` minions has its pillar."""
    minions = running.new_minions(count)
    requests = [minion.pillar_request(**grains) for minion, grains in minions]
    start = time.monotonic()
    sockets = [running.fleet.send(request, rcvtimeo=PATIENCE * 1000) for request in requests]
    replies = list(map(receive, sockets))
    seconds = time.monotonic() - start
    for (minion, _), reply in zip(minions, replies):
        pillar = minion.read_pillar(reply)
        assert (len(pillar), pillar["app0"]["host"]) == (sls_files + 1, minion.id.upper())
    return seconds


def main(count=500, scale=1):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    sls_files = SLS_FILES * scale
    row = f"A herd of {count} minions, until the last is served (wall)"
    table = Table(f"A pillar of {sls_files} SLS on Salt {salt.version.__version__}", {row: 3})
    for side in SIDES:
        with scratch_folder() as folder:
            config = pillar_site.config(folder / "site", sls_files, remotes=0)
            config.update(worker_threads=WORKERS, request_server_ttl=PATIENCE)
            with site(folder, side, **config) as running:
                running.warm_up(sls_files, compiles=WORKERS)
                table.record(row, side, serve(running, count, sls_files))
    table.print()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
