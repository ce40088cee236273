"""Whichever file of the package is damaged, Salt runs, and the cause and the fix are named.

With ``EVERY_FILE=1``, each file and folder suffers each damage, which takes a quarter of an hour.
``test_packaged.py`` has two cases on real daemons.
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

DAMAGES = UNREADABLE, ROOTS, MISSING, TRUNCATED = (
    "unreadable",
    "only for root",
    "missing",
    "truncated",
)
#: Each of these is needed in another way. The other files are like ``_broker/worker.py``.
#: The two Salts take turns. The last is for the oldest, whose pkg_resources lists each dist-info.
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
    ("runners", ROOTS),
    ("../../saltext_hotpath-*", ROOTS),
]


def every_case(extras):
    """Leave out what makes Salt lose the package before any code of ours can run."""
    package = extras / "saltext" / "hotpath"
    entry = {package.parent, package, package / "__init__.py", *extras.glob("*-info")}
    entry |= set(extras.glob("*/entry_points.txt"))
    paths = [it for it in extras.rglob("*") if "__pycache__" not in it.parts]
    return [
        (path, how)
        for path in paths
        for how in DAMAGES
        if how == ROOTS or path not in entry
        if how != TRUNCATED or (path.is_file() and path.stat().st_size)
    ]


def is_needed(path, how):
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
    # salt-run loads every runner, which is most of its time. That of the cloud has pkg_resources.
    runners = {it.stem for it in onedir.root.glob("lib/*/site-packages/salt/runners/*.py")}
    config["disable_runners"] = sorted(runners - {"cloud"})
    (scratch / "master" / "cache" / "proc").mkdir(parents=True)
    master = onedir.master(scratch / "master", **config)

    package = onedir.extras / "saltext" / "hotpath"
    share = CASES[salt == OLDEST :: 2]
    cases = [(next(package.glob(pattern)).resolve(), how) for pattern, how in share]
    cases = every_case(onedir.extras) if os.environ.get("EVERY_FILE") else cases
    scene = Path(__file__).with_name("damage_scene.py")
    (scratch / "cases").write_text(json.dumps(cases, default=str))
    command = shlex.join(map(str, [onedir.python, scene, master.conf, scratch / "cases"]))
    wrong = []
    for (path, how), output in zip(cases, json.loads(onedir.shell(command))):
        fix = "--force-reinstall" if how in (MISSING, TRUNCATED) else "umask 022"
        expected = ["git is served: True"]
        if not is_needed(path, how):
            expected += ['"retcode": 0']
        elif "runners" in path.parts and path.stem != "__init__" and how != ROOTS:
            expected += [fix]  # The log must do without the doctor.
        else:
            expected += [fix, '"install_faulty"']
        is_lost = is_needed(path, how) and how != ROOTS and "-info" not in str(path)
        if not all(it in output for it in expected) or (
            is_lost and re.search("parts:.* on", output)
        ):
            wrong.append(f"{path}, {how}:\n{output}")
    assert not wrong, "\n".join(wrong)
