"""``make sweep``: runs the smoke test, with real daemons, on many releases of Salt.

Each release runs from its source, with the Python and the libraries of a test environment.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ci import salt_releases
from ci.audit_salt import Record
from ci.salt_releases import order
from saltext.hotpath import _review


def covering(record: Record) -> list[str]:
    """Return a few releases that together have every reviewed variant (a greedy set cover)."""
    chosen, uncovered = [], record.variants()
    while uncovered:
        # Cover the rarest variant first, because the fewest releases have it.
        candidates = sorted(min(uncovered, key=len), key=order, reverse=True)
        chosen.append(
            max(candidates, key=lambda release: sum(release in variant for variant in uncovered))
        )
        uncovered = [releases for releases in uncovered if chosen[-1] not in releases]
    return sorted(chosen, key=order)


def environment(release: str, envs: Path) -> Path:
    """Return the test environment whose libraries suit `release`."""
    # From 3006.9 on, Salt needs the cryptography package, which 3006.6's environment lacks.
    if order(release) < (3006, 9):
        return envs / "3006.6"
    return envs / str(min(order(release)[0], 3008))


def smoke(wanted: str, folder: Path, envs: Path) -> bool:
    started = time.monotonic()
    try:
        release = salt_releases.fetch(wanted, folder)
    except salt_releases.FetchError as error:
        print(error, flush=True)
        return False
    path = os.pathsep.join([str((folder / release).resolve()), os.environ["PYTHONPATH"]])
    done = subprocess.run(
        [environment(release, envs) / "bin" / "python", "-m", "pytest", "--quiet", "tests/smoke"],
        env={**os.environ, "PYTHONPATH": path, "SMOKE_SALT": release},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    outcome = f"FAILED\n{done.stdout}" if done.returncode else "passed"
    print(f"Salt {release} ({time.monotonic() - started:.0f} s): {outcome}", flush=True)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("salts", nargs="*", help="releases, or series for their newest release")
    parser.add_argument("--releases", type=Path, required=True, help="where sources are kept")
    parser.add_argument("--envs", type=Path, required=True, help="the test environments")
    parser.add_argument("--jobs", type=int, default=2, help="how many releases run at once")
    options = parser.parse_args()
    salts = options.salts or covering(Record(Path(_review.RECORD)))
    print(f"Running the smoke test on {len(salts)} releases: {' '.join(salts)}", flush=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(
            pool.map(lambda wanted: smoke(wanted, options.releases, options.envs), salts)
        )
    failed = [salt for salt, has_passed in zip(salts, results) if not has_passed]
    print(f"Failed: {' '.join(failed)}" if failed else "All passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
