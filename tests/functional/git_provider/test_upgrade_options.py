"""Logins, host keys, certificates and depth: each under GitPython or gitcli, and then under us."""

import os
import subprocess

import pytest
import salt.config
from salt.exceptions import FileserverConfigError

from tests.support.git import PROVIDERS, Repository, git
from tests.support.git_home import Home
from tests.support.git_provider import Files, remote
from tests.support.git_servers import HttpServer, make_certificate, make_key, openssh

pytestmark = pytest.mark.oldest_and_newest

#: In the Salts that have gitcli, GitPython ignores a global login. In the others it refuses one.
HAS_GITCLI = "gitcli" in PROVIDERS
SIDES = {"stock": {"hotpath": False}, "ours": {}}


@pytest.fixture(autouse=True)
def home(scratch, monkeypatch):
    home = Home(scratch, monkeypatch)
    # With a privkey, gitcli runs the ssh of the PATH whatever git's config says.
    home.script("bin/ssh", f'exec {openssh("ssh")} -F {scratch}/.ssh/config "$@"')
    monkeypatch.setenv("PATH", f"{scratch}/bin:{os.environ['PATH']}")
    return home


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", {"a": "1"})


@pytest.fixture
def https(scratch, repo):
    with HttpServer(scratch, certificate=make_certificate(scratch / "server.pem")) as server:
        yield server


def who_serves(scratch, entry, **opts):
    """Return the sides that can fetch `entry` into an empty cache."""

    def serves(side):
        try:
            files = Files(scratch / os.urandom(4).hex(), [entry], **SIDES[side], **opts)
        except FileserverConfigError:
            return False
        return files.files() == ["a"]

    return [side for side in SIDES if serves(side)]


def test_a_password_that_stock_ignores_may_be_out_of_date(scratch, stock, home, https, caplog):
    https.login, url = "me:new", f"{https.url}/repo"
    opts = {"gitfs_ssl_verify": False, "gitfs_user": "me"}
    assert who_serves(scratch, url, **opts, gitfs_password="new") == ["ours"]
    assert who_serves(scratch, url, **opts, gitfs_password="old") == []
    assert "succeeded without" not in caplog.text

    home.git_config("credential.helper", "!printf 'username=me\\npassword=new\\n' && :")
    sides = who_serves(scratch, url, **opts, gitfs_password="old")
    assert sides == ["stock"] * HAS_GITCLI + ["ours"]
    assert caplog.text.count("succeeded without") == 1
    # GitPython refuses a remote's own login, so there it is the only one that we try.
    own = remote(url, user="me", password="old", ssl_verify=False)
    assert who_serves(scratch, own) == ["stock", "ours"] * (stock == "gitcli")


def test_a_privkey_may_be_out_of_date_beside_an_agent(
    scratch, stock, repo, home, sshd, monkeypatch
):
    home.known_hosts.write_text(sshd.known_hosts_line("ed25519"))
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket := scratch / "agent"))
    with subprocess.Popen([openssh("ssh-agent"), "-Da", socket], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            subprocess.run([openssh("ssh-add"), "-q", sshd.key], check=True)
            old = str(make_key(scratch / "old"))
            sides = who_serves(scratch, f"{sshd.url}{repo.path}", gitfs_privkey=old)
        finally:
            agent.kill()
    assert sides == ["stock"] * HAS_GITCLI + ["ours"]


def test_without_a_privkey_host_keys_are_checked_alike(scratch, stock, repo, home, sshd):
    # Without BatchMode, stock's ssh would ask on the terminal of whoever runs the tests.
    home.ssh_config(f"IdentityFile {sshd.key}", "BatchMode yes")
    url = f"{sshd.url}{repo.path}"
    assert who_serves(scratch, url) == []
    home.known_hosts.write_text(sshd.known_hosts_line("ed25519"))
    assert who_serves(scratch, url) == ["stock", "ours"]
    sshd.change_host_keys()
    assert who_serves(scratch, url) == []


@pytest.mark.parametrize("stock", ["gitcli"] if HAS_GITCLI else ["gitpython"], indirect=True)
def test_with_a_privkey_only_gitcli_accepts_a_changed_host_key(scratch, stock, repo, sshd):
    entry, gitcli = remote(f"{sshd.url}{repo.path}", privkey=sshd.key), ["stock"] * HAS_GITCLI
    assert who_serves(scratch, entry) == [*gitcli, "ours"]
    sshd.change_host_keys()
    assert who_serves(scratch, entry) == gitcli


def test_false_in_quotes_turns_verification_off_only_for_us(scratch, stock, https):
    url = f"{https.url}/repo"
    assert who_serves(scratch, url) == []
    assert who_serves(scratch, remote(url, ssl_verify=False)) == ["stock", "ours"]
    assert who_serves(scratch, remote(url, ssl_verify="False")) == ["ours"]


def test_only_gitcli_lets_gits_config_override_a_written_ssl_verify(scratch, stock, home, https):
    home.git_config("http.sslVerify", "false")
    url, is_gitcli = f"{https.url}/repo", stock == "gitcli"
    assert who_serves(scratch, url) == ["stock", "ours"] * is_gitcli
    assert who_serves(scratch, remote(url, ssl_verify=True)) == ["stock"] * is_gitcli


@pytest.mark.parametrize("written", ["", "gitfs_depth: 2"])
def test_the_depth_is_stocks_unless_gitpython_ignores_a_written_one(scratch, stock, repo, written):
    def commits_fetched(side):
        files = Files(scratch / side, [repo.url], **opts, **SIDES[side])
        (folder,) = (path.parent for path in (scratch / side).glob("cache/**/objects"))
        objects = git(folder, "cat-file", "--batch-all-objects", "--batch-check")
        return objects.count(" commit "), files

    first = repo.git("rev-parse", "HEAD")
    for text in "23":
        repo.commit({"a": text})
    (scratch / "master").write_text(f"root_dir: {scratch}\n{written}")
    loaded = salt.config.master_config(str(scratch / "master"))
    opts = {key: loaded[key] for key in ("conf_file", "gitfs_depth") if key in loaded}
    (of_stock, _), (of_ours, files) = map(commits_fetched, SIDES)
    assert of_stock == (3 if stock == "gitpython" else 2 if written else 1)
    assert of_ours == (2 if written else of_stock)
    assert files.read("a", first) == b"1"
