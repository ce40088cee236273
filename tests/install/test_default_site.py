"""A default install, whose remotes sign in through ``~/.ssh/config`` and a credential helper.

Its only config of ours is ``hotpath: true``, and a short timeout.
"""

import os
import shutil
from pathlib import Path

import pytest

from tests.install.onedir import NEWEST, OLDEST, USER, give_to_user
from tests.install.wheels import shipped
from tests.support.git import Repository, pillar_files
from tests.support.git_servers import HOST, HttpServer, Relay, Sshd, make_key, openssh
from tests.support.logs import our_crashes
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

TIMEOUT = 10


class CountingSshd(Sshd):
    connections = 0

    def finish_request(self, request, client_address):
        self.connections += 1
        super().finish_request(request, client_address)


class Home:
    """A home folder for the master's user, which only the programs in `bin` see.

    OpenSSH takes the home from the passwd entry. So each program gets a mount namespace, in which
    that entry differs.
    """

    def __init__(self, folder, onedir):
        self.path, self.bin, passwd = folder / "home", folder / "bin", folder / "passwd"
        (self.path / ".ssh").mkdir(parents=True, mode=0o700)
        self.bin.mkdir()
        entries = Path("/etc/passwd").read_text().splitlines(keepends=True)
        others = "".join(entry for entry in entries if not entry.startswith(f"{USER.pw_name}:"))
        own = f"{USER.pw_name}:x:{USER.pw_uid}:{USER.pw_gid}::{self.path}:/bin/sh\n"
        passwd.write_text(others + own)
        # A fetched OpenSSH lies where that user cannot read it.
        shutil.copy(openssh("ssh"), self.bin)
        for name in ("salt-master", "salt-run"):
            script = f'mount --bind {passwd} /etc/passwd && exec {onedir.root / name} "$@"'
            (self.bin / name).write_text(f"#!/bin/sh\nexec unshare -m sh -c '{script}' - \"$@\"\n")
            (self.bin / name).chmod(0o755)

    def write(self, name, text):
        """Replace a file in one step, as a tool that rotates a token does."""
        new = self.path / "new"
        new.write_text(text)
        new.chmod(0o600)
        os.chown(new, USER.pw_uid, USER.pw_gid)
        new.rename(self.path / name)


@pytest.mark.parametrize("salt", [OLDEST, NEWEST])
def test_a_default_install_needs_nothing_but_hotpath_true(salt, onedir_of, scratch):
    scratch.chmod(0o755)
    onedir = onedir_of(salt)
    onedir.shell(f"salt-pip install --no-index {shipped()}")
    home = Home(scratch, onedir)
    states = Repository(scratch / "states", {"motd": "1"})
    pillar = Repository(scratch / "pillar", pillar_files(colour="red"))
    Repository(scratch / "formula", {"formula": "1"})

    with (
        CountingSshd(scratch / "sshd") as sshd,
        HttpServer(scratch, login="salt:first-token") as web,
        HttpServer(scratch) as public,
        Relay(public.port) as relay,
    ):
        key = sshd.allow(make_key(home.path / ".ssh" / "deploy"))
        home.write(".ssh/known_hosts", sshd.known_hosts_line("ed25519"))
        alias = f"HostName {HOST}\nPort {sshd.port}\nUser {sshd.user}\nIdentityFile {key}\n"
        home.write(".ssh/config", f"Host forge\n{alias}")
        home.write(".gitconfig", "[credential]\nhelper = store\n")
        home.write(".git-credentials", f"http://{web.login}@{HOST}:{web.port}\n")
        give_to_user(home.path)
        master = onedir.master(
            scratch / "master",
            hotpath=True,
            hotpath_git_timeout=TIMEOUT,
            worker_threads=1,
            fileserver_backend=["gitfs"],
            gitfs_update_interval=1,
            gitfs_remotes=[
                f"http://{HOST}:{relay.port}/formula",
                f"ssh://forge{states.path}",
            ],
            # After a fetch, git stores its token again. A scheduled one could so undo the rotation.
            git_pillar_update_interval=86400,
            ext_pillar=[{"git": [f"master {web.url}/pillar"]}],
        )
        master.bin = home.bin
        master.env.update(PATH=f"{home.bin}:{master.env['PATH']}", HOME=str(scratch))
        first_seen = {}

        def keeps_fetching_during_one_stall():
            return sshd.connections - first_seen.setdefault(relay.connections, sshd.connections) > 2

        def remotes():
            return master.run("hotpath.status")["remotes"]

        with master:
            wait_for(lambda: master.run("fileserver.file_list") == ["formula", "motd"], "the files")
            assert master.run("pillar.show_pillar", "web")["colour"] == "red"
            assert [(remote["provider"], remote["transport"]) for remote in remotes()] == [
                ("hotpath", "git")
            ] * 3

            # A fetch stalls. The remote after it, and pillar, are updated all the same.
            relay.rate, connections = 0, relay.connections
            wait_for(lambda: relay.connections > connections, "a fetch to stall")
            commit = states.commit({"motd": "2"})
            wait_for(keeps_fetching_during_one_stall, "updates of the other remote")
            wait_for(lambda: remotes()[1]["commit"] == commit, "the other remote")

            web.login = "salt:second-token"
            home.write(".git-credentials", f"http://{web.login}@{HOST}:{web.port}\n")
            pillar.commit(pillar_files(colour="blue"))
            assert list(master.run("git_pillar.update").values()) != [False]
            assert master.run("pillar.show_pillar", "web")["colour"] == "blue"

            wait_for(lambda: remotes()[0]["failing_since"], "the stalled fetch to end")
            stalled, *others = remotes()
            assert f"{TIMEOUT} s" in stalled["last_error"]
            assert [remote["failing_since"] for remote in others] == [None, None]
            assert master.run("fileserver.file_list") == ["formula", "motd"]

        assert "-token" not in master.log()
        assert our_crashes(master.log()) == []
