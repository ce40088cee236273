"""Runs benchmarks, each in its own process: ``python -m tests.bench [NAME ...]``."""

import subprocess
import sys
import time

from tests.support.salts import bin_of

#: The benchmarks that run when none is named: ``{name: [module, *arguments]}``.
DEFAULT = {
    "beacons": ["beacons"],
    "git": ["git_provider"],
    "highstate": ["git_highstate"],
    "pillar": ["pillar"],
    "pillar-3006": ["pillar"],
    "pillar-herd": ["pillar_herd"],
    "client": ["request_client"],
    "codec": ["codec"],
    "broker": ["broker"],
    "footprint": ["footprint"],
    "events": ["events"],
    "events-3006": ["events"],
}
#: The benchmarks that run only by name, or with ``all``.
LONG = {
    "beacons-x10": ["beacons", "10"],
    "git-x10": ["git_provider", "10"],
    "highstate-x10": ["git_highstate", "10"],
    "pillar-x10": ["pillar", "10"],
    "pillar-x10-3006": ["pillar", "10"],
    "pillar-herd-3006": ["pillar_herd"],
    "pillar-herd-x10": ["pillar_herd", "100", "10"],
    "pillar-memory": ["pillar_memory"],
    "git-command": ["git_command"],
    "git-growth": ["git_growth"],
    "git-updates": ["git_updates"],
    "delivery": ["beacon_delivery"],
    "audit": ["beacon_audit"],
    "event-flood": ["event_flood"],
    "herds": ["herd_chart"],
    "slow-peers": ["slow_peers"],
}
ALL = {**DEFAULT, **LONG}


def main(*names):
    names = ALL if names == ("all",) else names or DEFAULT
    if unknown := [name for name in names if name not in ALL]:
        sys.exit(f"No benchmark is called {', '.join(unknown)}. There are: all, {', '.join(ALL)}.")
    failed = []
    for number, name in enumerate(names, 1):
        print(f"\n[{number}/{len(names)}] {name}, from {time.strftime('%X')}", flush=True)
        module, *arguments = ALL[name]
        python = bin_of("3006") / "python" if name.endswith("-3006") else sys.executable
        command = [python, "-u", "-m", f"tests.bench.{module}", *arguments]
        # On Ctrl-C, `subprocess.run` would kill the benchmark before it has stopped its daemons.
        with subprocess.Popen(command) as benchmark:
            try:
                if benchmark.wait():
                    failed.append(name)
            except KeyboardInterrupt:
                sys.exit(benchmark.wait() or 1)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
