"""Signed commits on a packaged master, whose user is not root and has no home folder."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.install.onedir import NEWEST, OLDEST, USER
from tests.install.wheels import shipped
from tests.support.git import Repository, pillar_files
from tests.support.git_servers import HttpServer
from tests.support.git_signing import Keyring, PgpKey, SshKey
from tests.support.logs import our_crashes

pytestmark = pytest.mark.timeout(900)

#: Updates gitfs and lists some saltenvs, as root. salt-ssh opens the file server in this way.
AS_ROOT = """
import json, sys, salt.config, salt.fileserver
server = salt.fileserver.Fileserver(salt.config.master_config(sys.argv[1]))
server.update()
print(json.dumps([server.file_list({"saltenv": name}) for name in sys.argv[2:]]))
"""


def folder_of(program, scratch):
    """Return the folder of `program`, or of a copy if other users cannot reach that folder."""
    prefix = Path(program).parents[1]
    if all(folder.stat().st_mode & 0o001 for folder in (prefix, *prefix.parents)):
        return Path(program).parent
    return shutil.copytree(prefix, scratch / prefix.name, symlinks=True) / "bin"


@pytest.mark.parametrize("salt", [OLDEST, NEWEST])
def test_a_master_that_is_not_root_serves_only_signed_commits(salt, onedir_of, scratch):
    def served():
        pillar = master.run("pillar.show_pillar", "web")
        return master.run("fileserver.file_list"), pillar["n"]

    def update():
        master.run("fileserver.update")
        master.run("git_pillar.update")

    scratch.chmod(0o755)
    onedir = onedir_of(salt)
    onedir.shell(f"salt-pip install --no-index {shipped()}")
    states, pillar = Repository(scratch / "states"), Repository(scratch / "pillar")
    with Keyring(scratch / "gpg") as keyring, HttpServer(scratch) as web:
        ssh, pgp = SshKey(scratch / "key"), PgpKey(keyring, "ann")
        signers = {scratch / "allowed": ssh, scratch / "keys.asc": pgp}
        for path, key in signers.items():
            path.write_bytes(key.allowed())
            path.chmod(0o644)
        old = pgp.commit(states, {"1": ""})
        ssh.commit(states, {"2": ""})
        pgp.commit(pillar, pillar_files(n=1))
        master = onedir.master(
            scratch / "master",
            hotpath=True,
            hotpath_git_signers=list(map(str, signers)),
            worker_threads=1,
            fileserver_backend=["gitfs"],
            gitfs_remotes=[f"{web.url}/states"],
            ext_pillar=[{"git": [f"master {web.url}/pillar"]}],
        )
        folders = (folder_of(program, scratch) for program in (ssh.keygen, keyring.program))
        master.env["PATH"] = ":".join([*map(str, folders), master.env["PATH"]])
        with master:
            update()
            unsigned = states.commit({"3": ""})
            pillar.commit(pillar_files(n=2))
            update()
            assert served() == (["1", "2"], 1)
            assert master.run("fileserver.file_list", f"saltenv={old}") == ["1"]

            newest = pgp.commit(states, {"4": ""})
            command = [onedir.python, "-c", AS_ROOT, master.conf / "master", "base", old, unsigned]
            listed = subprocess.check_output(command, env=master.env, umask=0o077, timeout=300)
            assert json.loads(listed) == [["1", "2", "3", "4"], ["1"], []]

            (scratch / "allowed").chmod(0o600)
            ssh.commit(states, {"5": ""})
            master.run("fileserver.update")
            of_states, of_pillar = master.run("hotpath.status")["remotes"]
    assert (of_states["commit"], of_pillar["signatures"]["refused_total"]) == (newest, 1)
    assert f"{scratch}/allowed" in of_states["last_error"]
    assert "Permission denied" in of_states["last_error"]
    cache = master.root / "cache/hotpath/git-v1"
    assert {path.lstat().st_uid for path in cache.rglob("*")} == {USER.pw_uid}
    assert our_crashes(master.log()) == []
