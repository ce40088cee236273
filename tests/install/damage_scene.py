"""Damages the installed package in each given way, and runs ``salt-run hotpath.doctor`` on it.

``test_damage.py`` runs this script with the onedir install's Python. It imports Salt once, forks
for each case, and prints each case's output in a JSON list. Its arguments are the master's config
folder and a JSON file of the cases.
"""

import contextlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import salt.cli.run
import salt.config
import salt.loader
import salt.runner
import salt.scripts
import salt.utils.gitfs
import salt.utils.verify


@contextlib.contextmanager
def damaged(path, how):
    original = path.with_name("original")
    if how in ("unreadable", "only for root"):
        mode = path.stat().st_mode
        path.chmod(0o700)
        yield
        path.chmod(mode)
        return
    path.rename(original)
    if how == "truncated":
        whole = original.read_bytes()
        # Cut at the end of a statement, so that the file still compiles.
        path.write_bytes(whole[: whole.rfind(b"\n\n\n", 0, len(whole) // 2) + 1 or len(whole) // 2])
    yield
    original.replace(path)


def run_doctor(conf, how):
    opts = salt.config.master_config(f"{conf}/master")
    if how == "unreadable":
        salt.utils.verify.check_user(opts["user"])
    assert "saltext.hotpath" not in sys.modules
    sys.argv = ["salt-run", "-c", conf, "--out=json", "hotpath.doctor"]
    with contextlib.suppress(SystemExit):
        salt.scripts.salt_run()
    # To list the modules of a kind, Salt loads them all, and raises on an unreadable file.
    for kind in ("runners", "modules", "beacons", "output", "log_handlers"):
        folders = salt.loader._module_dirs(opts, kind)
        ours = [folder for folder in folders if "saltext" in folder]
        len(salt.loader.LazyLoader(ours, opts, tag=kind))
    with contextlib.suppress(Exception):
        parts = salt.loader.runner(opts)["hotpath.status"]()["parts"]
        print("parts:", *{part["state"] for part in parts.values()})
    print("git is served:", "gitfs.envs" in salt.loader.fileserver(opts, ["gitfs"]))


def output_of_doctor(conf, how):
    with tempfile.TemporaryFile("w+") as output:
        if (child := os.fork()) == 0:
            try:
                for stream in (1, 2):
                    os.dup2(output.fileno(), stream)
                run_doctor(conf, how)
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(0)
        os.waitpid(child, 0)
        output.seek(0)
        return output.read()


if __name__ == "__main__":
    outputs = []
    for file, damage in json.loads(Path(sys.argv[2]).read_text()):
        with damaged(Path(file), damage):
            outputs.append(output_of_doctor(sys.argv[1], damage))
    print(json.dumps(outputs))
