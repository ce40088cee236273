"""Runs ``salt-run hotpath.doctor`` once for each damage to the package, and prints what happened.

It is a program for the packaged install's Python, which imports Salt once and forks for each case.
Its arguments are the master's config folder, and a JSON file of the cases.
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
        # At the end of a statement, where it still compiles.
        path.write_bytes(whole[: whole.rfind(b"\n\n\n", 0, len(whole) // 2) + 1 or len(whole) // 2])
    yield
    original.replace(path)


def play(conf, how):
    opts = salt.config.master_config(f"{conf}/master")
    if how == "unreadable":
        salt.utils.verify.check_user(opts["user"])
    assert "saltext.hotpath" not in sys.modules
    sys.argv = ["salt-run", "-c", conf, "--out=json", "hotpath.doctor"]
    with contextlib.suppress(SystemExit):
        salt.scripts.salt_run()
    # Salt loads all modules of a kind to list them, and then gives up on one that it cannot read.
    for kind in ("runners", "modules", "beacons", "output", "log_handlers"):
        folders = salt.loader._module_dirs(opts, kind)
        ours = [it for it in folders if "saltext" in it]
        len(salt.loader.LazyLoader(ours, opts, tag=kind))
    with contextlib.suppress(Exception):
        parts = salt.loader.runner(opts)["hotpath.status"]()["parts"]
        print("parts:", *{it["state"] for it in parts.values()})
    print("git is served:", "gitfs.envs" in salt.loader.fileserver(opts, ["gitfs"]))


def outcome(conf, how):
    with tempfile.TemporaryFile("w+") as output:
        if (child := os.fork()) == 0:
            try:
                for stream in (1, 2):
                    os.dup2(output.fileno(), stream)
                play(conf, how)
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(0)
        os.waitpid(child, 0)
        output.seek(0)
        return output.read()


if __name__ == "__main__":
    outcomes = []
    for file, damage in json.loads(Path(sys.argv[2]).read_text()):
        with damaged(Path(file), damage):
            outcomes.append(outcome(sys.argv[1], damage))
    print(json.dumps(outcomes))
