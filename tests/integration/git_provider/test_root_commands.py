"""Commands that stay root, such as salt-ssh, share the cache of a master that is not root.

The scenario runs as a program, so that a user who is not root can run it in a user namespace.
"""

import os
import pwd
import stat
import subprocess
import sys

import pytest
import salt.fileserver
import salt.loader
import salt.pillar

from tests.support.daemons import Master, scratch_folder
from tests.support.fleet import Fleet
from tests.support.git import Repository, pillar_files
from tests.support.git_locks import Cache, Child, holder, is_free, lock_file
from tests.support.git_servers import HOST, GitDaemon, Sshd, make_key, ssh_keygen
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

USER = pwd.getpwnam("nobody")
#: CAP_DAC_READ_SEARCH lets that user import Python and Salt from wherever they are installed.
AS_USER = [
    *("setpriv", f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


def give_to_user(folder):
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, USER.pw_uid, USER.pw_gid)


def unusable_by_user(*folders):
    """Return the files that the master's user could not use, or that others could change."""
    found = {path: path.lstat() for folder in folders for path in (folder, *folder.rglob("*"))}
    return [
        f"{path}: user {status.st_uid}, {stat.filemode(status.st_mode)}"
        for path, status in found.items()
        if status.st_uid != USER.pw_uid
        or not (stat.S_ISLNK(status.st_mode) or status.st_mode & 0o422 == 0o400)
    ]


def as_root(umask, body):
    with Child(lambda: (os.umask(umask), body())) as child:
        assert child.wait() == 0


class UserMaster(Master):
    def command(self):
        return [*AS_USER, *super().command()]

    def run_as_user(self, *arguments):
        command = [*AS_USER, self.bin / "salt-run", "-c", self.conf, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=180)


def share_the_git_cache(folder):
    states = Repository(folder / "states", {"version": "0"})
    pillar = Repository(folder / "pillar", pillar_files(version=0))
    with GitDaemon(folder) as git, Sshd(folder / "sshd") as sshd:
        key = sshd.allow(make_key(folder / "key"))
        master = UserMaster(
            folder / "master",
            user=USER.pw_name,
            hotpath=True,
            winrepo_provider="hotpath",
            winrepo_remotes_ng=[f"{git.url}/states"],
            winrepo_dir_ng=str(folder / "master" / "winrepo"),
            gitfs_provider="hotpath",
            git_pillar_provider="hotpath",
            fileserver_backend=["git"],
            gitfs_remotes=[f"{git.url}/states"],
            gitfs_update_interval=86400,
            git_pillar_update_interval=86400,
            git_pillar_privkey=key,
            ext_pillar=[{"git": [f"master {sshd.url}{pillar.path}"]}],
            # Salt's own files in cachedir are not under test.
            minion_data_cache=False,
        )
        cache = master.root / "cache" / "hotpath"
        cache.parent.mkdir()
        opts = {**master.opts, "extension_modules": str(folder / "extmods")}

        def push_and_read_as_root(version, umask):
            def read():
                runners = salt.loader.runner(opts)
                for runner in (
                    "fileserver.update",
                    "git_pillar.update",
                    "winrepo.update_git_repos",
                ):
                    runners[runner]()
                load = {"path": "version", "saltenv": "base", "loc": 0}
                assert salt.fileserver.Fileserver(opts).serve_file(load)["data"] == str(version)
                compiled = salt.pillar.Pillar(opts, {}, "any", None).compile_pillar()
                assert compiled == {"version": version}

            states.commit({"version": str(version)})
            pillar.commit(pillar_files(version=version))
            as_root(umask, read)
            assert (master.root / "winrepo/states/_/version").read_text() == str(version)
            assert not unusable_by_user(cache, master.root / "winrepo")

        # Root comes first, so it makes the cache and remembers the host's key.
        give_to_user(master.root)
        push_and_read_as_root(1, 0o777)
        assert (cache / "known_hosts").exists()

        with master, Fleet(folder / "fleet", master) as fleet:
            minion = fleet.sign_in("minion")

            def served():
                file = minion.request("_serve_file", path="version", saltenv="base", loc=0)
                data = minion.read_pillar(fleet.ask(minion.pillar_request()))
                return int(minion.read(fleet.ask(file))["data"]), data["version"]

            def is_idle():
                return len(list(cache.glob("git-v1/*/*/health"))) == 2 and not any(
                    cache.glob("git-v1/*/*/update.lk")
                )

            wait_for(is_idle, "the master's first updates")
            for version, umask in enumerate((0o027, 0o000), start=2):
                push_and_read_as_root(version, umask)
                wait_for(
                    lambda number=version: served() == (number, number),
                    "the master to serve the push",
                )

            # Root has other keys and settings, so its failures stay out of the master's status.
            def fail():
                refused_key = str(make_key(folder / "refused"))
                runners = salt.loader.runner({**opts, "git_pillar_privkey": refused_key})
                assert list(runners["git_pillar.update"]().values()) == [False]
                status = runners["hotpath.status"]()
                assert [remote["last_error"] for remote in status["remotes"]][:2] == [None, None]

            as_root(0o027, fail)
            assert not unusable_by_user(cache, master.root / "s" / "hotpath-master")

            # This is what the error about a changed host key tells root to do.
            ssh_keygen("-R", f"[{HOST}]:{sshd.port}", "-f", cache / "known_hosts")
            states.commit({"version": "4"})
            pillar.commit(pillar_files(version=4))
            for runner in ("fileserver.update", "git_pillar.update"):
                master.run_as_user(runner)
            wait_for(lambda: served() == (4, 4), "the master to serve its own updates")


def die_holding_a_stock_lock(folder):
    cache = Cache(folder / "locks")
    remote = cache.remote()
    give_to_user(cache.folder / "cache")
    os.umask(0o077)
    with holder(remote):
        assert not unusable_by_user(lock_file(remote))

    def take_over():
        os.setresuid(*[USER.pw_uid] * 3)
        assert is_free(remote)

    # The child cannot import anything once it has given up root.
    assert is_free(remote, "checkout")
    cache.folder.chmod(0o755)
    with Child(take_over) as child:
        assert child.wait() == 0


def test_root_leaves_nothing_that_the_master_cannot_use():
    as_own_root = [] if os.geteuid() == 0 else ["unshare", "--map-auto", "--map-root-user"]
    subprocess.run([*as_own_root, sys.executable, "-m", __name__], check=True)


if __name__ == "__main__":
    with scratch_folder() as scratch:
        scratch.chmod(0o755)
        share_the_git_cache(scratch)
        die_holding_a_stock_lock(scratch)
