"""Whichever file of the package is damaged, Salt still runs, and names the cause and the fix.

With ``EVERY_FILE=1``, every kind of damage is tried on every file and folder, which takes a quarter
of an hour. ``test_packaged.py`` has two more cases on real daemons.
"""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.install.onedir import NEWEST, OLDEST
from tests.install.wheels import shipped

pytestmark = pytest.mark.timeout(3600)

DAMAGES = UNREADABLE, ROOT_ONLY, MISSING, TRUNCATED = (
    "unreadable",
    "only for root",
    "missing",
    "truncated",
)
#: Each of these paths is loaded in a different way. All other files are like the first. The two
#: Salt versions take alternate cases. The last case must fall to the oldest Salt, whose
#: pkg_resources lists each dist-info folder.
CASES = [
    ("_broker/worker.py", MISSING),
    ("_broker", UNREADABLE),
    ("_files.py", UNREADABLE),
    ("_files.py", TRUNCATED),
    ("_hooks", UNREADABLE),
    ("_hooks/git_provider.py", TRUNCATED),
    ("_native.abi3.so", TRUNCATED),
    ("_monitoring/doctor.py", MISSING),
    ("_monitoring/__pycache__/report.*.pyc", TRUNCATED),
    ("beacons/hotpath_inotify.py", UNREADABLE),
    ("config.py", TRUNCATED),
    ("log_handlers/hotpath.py", UNREADABLE),
    ("runners", ROOT_ONLY),
    ("../../saltext_hotpath-*", ROOT_ONLY),
]


def every_case(extras):
    """Return every ``(path, damage)``, except those that hide the package from Salt altogether."""
    package = extras / "saltext" / "hotpath"
    entry = {package.parent, package, package / "__init__.py", *extras.glob("*-info")}
    entry |= set(extras.glob("*/entry_points.txt"))
    paths = [path for path in extras.rglob("*") if "__pycache__" not in path.parts]
    return [
        (path, how)
        for path in paths
        for how in DAMAGES
        if how == ROOT_ONLY or path not in entry
        if how != TRUNCATED or (path.is_file() and path.stat().st_size)
    ]


def is_needed(path, how):
    """Return whether this damage affects a file that the package needs at run time."""
    if path.name in ("METADATA", "entry_points.txt"):
        return how != TRUNCATED
    if "-info/" in str(path):
        return False
    return path.suffix in ("", ".py", ".so", ".json", ".dist-info")


@pytest.mark.parametrize("salt", [OLDEST, NEWEST])
def test_salt_runs_and_names_the_damage(salt, onedir_of, scratch):
    onedir = onedir_of(salt)
    onedir.shell(f"salt-pip install --no-index {shipped()}")
    scratch.chmod(0o755)
    config = {"hotpath": True, "gitfs_provider": "hotpath", "fileserver_backend": ["gitfs"]}
    # salt-run spends most of its time loading runners. Keep `cloud`, which imports pkg_resources.
    runners = {path.stem for path in onedir.root.glob("lib/*/site-packages/salt/runners/*.py")}
    config["disable_runners"] = sorted(runners - {"cloud"})
    (scratch / "master" / "cache" / "proc").mkdir(parents=True)
    master = onedir.master(scratch / "master", **config)

    package = onedir.extras / "saltext" / "hotpath"
    our_half = CASES[salt == OLDEST :: 2]
    cases = [(next(package.glob(pattern)).resolve(), how) for pattern, how in our_half]
    cases = every_case(onedir.extras) if os.environ.get("EVERY_FILE") else cases
    script = Path(__file__).with_name("damage_scene.py")
    (scratch / "cases").write_text(json.dumps(cases, default=str))
    command = shlex.join(map(str, [onedir.python, script, master.conf, scratch / "cases"]))
    failures = []
    for (path, how), output in zip(cases, json.loads(onedir.shell(command))):
        fix = "--force-reinstall" if how in (MISSING, TRUNCATED) else "umask 022"
        expected = ["git is served: True"]
        if not is_needed(path, how):
            expected += ['"retcode": 0']
        elif "runners" in path.parts and path.stem != "__init__" and how != ROOT_ONLY:
            expected += [fix]  # The doctor cannot load, so the log must name the fix.
        else:
            expected += [fix, '"install_faulty"']
        must_stand_down = is_needed(path, how) and how != ROOT_ONLY and "-info" not in str(path)
        if not all(text in output for text in expected) or (
            must_stand_down and re.search("parts:.* on", output)
        ):
            failures.append(f"{path}, {how}:\n{output}")
    assert not failures, "\n".join(failures)
