"""Transports, credentials, host verification, submodules, and remotes that do not answer."""

import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import salt.fileclient
import salt.loader

from tests.support.git import Repository
from tests.support.git_provider import Files, Pillars, add_submodule, master_opts, remote
from tests.support.git_servers import (
    HOST,
    GitDaemon,
    HttpServer,
    Proxy,
    Relay,
    closed_port,
    make_certificate,
    make_key,
    openssh,
    ssh_keygen,
)
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

LOGIN = {"user": "me", "password": "s3cret"}


@pytest.fixture(autouse=True)
def home(scratch, monkeypatch):
    monkeypatch.setenv("HOME", str(scratch))
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    (scratch / ".ssh").mkdir()
    # ssh ignores HOME.
    options = f"-F none -o UserKnownHostsFile={scratch}/.ssh/known_hosts"
    monkeypatch.setenv("GIT_SSH_COMMAND", f"{openssh('ssh')} {options}")


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", {"a": "1"})


@pytest.fixture
def certificate(scratch, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(make_certificate(scratch / "trusted.pem")))
    monkeypatch.setenv("GIT_SSL_CAINFO", str(scratch / "trusted.pem"))
    return scratch / "trusted.pem"


def assert_serves_and_updates(scratch, repo, entry, **opts):
    files = Files(scratch, [entry], **opts)
    assert files.read("a") == (repo.path / "a").read_bytes()
    repo.commit({"a": (text := os.urandom(4).hex())})
    files.update()
    assert files.read("a") == text.encode()


@pytest.mark.usefixtures("git_transport")
def test_https_checks_the_certificate_unless_told_not_to(scratch, repo, caplog):
    with HttpServer(scratch, certificate=make_certificate(scratch / "unknown.pem")) as server:
        assert Files(scratch, [f"{server.url}/repo"]).files() == []
        assert "certificate" in caplog.text
        assert_serves_and_updates(scratch, repo, remote(f"{server.url}/repo", ssl_verify=False))


@pytest.mark.usefixtures("git_transport")
def test_https_checks_the_host_name(scratch, repo, certificate, caplog):
    with HttpServer(scratch, certificate=certificate) as server:
        assert Files(scratch, [f"https://localhost:{server.port}/repo"]).files() == []
    assert "certificate" in caplog.text


@pytest.mark.usefixtures("git_transport")
def test_https_with_a_password_in_the_options_or_the_url(scratch, repo, certificate):
    with HttpServer(scratch, "me:s3cret", certificate) as server:
        assert_serves_and_updates(scratch, repo, remote(f"{server.url}/repo", **LOGIN))
        assert_serves_and_updates(scratch, repo, f"https://me:s3cret@{HOST}:{server.port}/repo")


def test_plain_http_gets_a_password_only_with_insecure_auth(scratch, repo, caplog):
    with HttpServer(scratch, "me:s3cret") as server:
        assert Files(scratch, [f"http://me:s3cret@{HOST}:{server.port}/repo"]).files() == []
        assert server.logins == []
        assert "insecure_auth" in caplog.text
        assert_serves_and_updates(
            scratch, repo, remote(f"{server.url}/repo", insecure_auth=True, **LOGIN)
        )


@pytest.mark.usefixtures("git_transport")
def test_a_password_does_not_follow_a_redirect(scratch, repo, certificate):
    with (
        HttpServer(scratch, "me:s3cret", certificate) as other,
        HttpServer(scratch, "me:s3cret", certificate, redirect=other.url) as server,
    ):
        assert Files(scratch, [remote(f"{server.url}/repo", **LOGIN)]).files() == []
    assert server.logins
    assert other.logins == []


def test_no_secret_is_shown_or_stored(scratch, repo, certificate, caplog, git_transport):
    caplog.set_level(1, "saltext")
    with HttpServer(scratch, "me:other", certificate) as server, closed_port() as port:
        remotes = [
            f"https://me:s3cret@{HOST}:{server.port}/repo",
            f"https://s3cret@{HOST}:{port}/repo",
            # This password reads as a port and a path.
            f"https://127.1:{port}/s3cret@{HOST}/repo",
            remote(f"{server.url}/repo", proxy=f"http://me:s3cret@{HOST}:{port}", **LOGIN),
            f"{server.url}/repo?private_token=s3cret",
            f"{server.url}/repo#s3cret",
        ]
        errors = Pillars(scratch, remotes).compile()["_errors"]
        files = Files(scratch, remotes)
        shown = [errors, files.server.update_intervals(), files.server.lock(), caplog.text]
    assert len(errors) == 6
    assert "%2F" in errors[2]
    assert "authentication failed" in (errors[0].lower() if git_transport == "git" else errors[0])
    stored = [path.read_bytes() for path in files.cache.rglob("*") if path.is_file()]
    assert "s3cret" not in repr([shown, stored])


@pytest.mark.parametrize("login", [None, "me:s3cret"])
@pytest.mark.parametrize(("is_tls", "method"), [(False, "GET"), (True, "CONNECT")])
@pytest.mark.usefixtures("git_transport")
def test_a_proxy_is_used(scratch, repo, certificate, is_tls, method, login):
    with HttpServer(scratch, None, is_tls and certificate) as server, Proxy(login) as proxy:
        address = f"http://{f'{login}@' if login else ''}{HOST}:{proxy.port}"
        assert_serves_and_updates(scratch, repo, f"{server.url}/repo", gitfs_proxy=address)
    assert method in proxy.methods


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
@pytest.mark.usefixtures("git_transport")
def test_an_ssh_key_with_a_passphrase_and_no_public_file(scratch, repo, sshd, kind):
    key = sshd.allow(make_key(scratch / kind, kind, "open up"))
    os.remove(f"{key}.pub")
    entry = remote(f"{sshd.url}{repo.path}", privkey=key, passphrase="open up")
    assert Files(scratch, [entry]).read("a") == b"1"


@pytest.mark.usefixtures("git_transport")
def test_an_scp_style_url(scratch, repo, sshd):
    url = f"[{sshd.user}@{HOST}:{sshd.port}]:{repo.path}"
    assert_serves_and_updates(
        scratch, repo, url, gitfs_privkey=sshd.key, gitfs_pubkey=f"{sshd.key}.pub"
    )


def test_a_wrong_ssh_key_is_reported(scratch, repo, sshd, caplog):
    key = str(make_key(scratch / "stranger"))
    assert Files(scratch, [f"{sshd.url}{repo.path}"], gitfs_privkey=key).files() == []
    assert "SSH authentication failed" in caplog.text


def test_a_host_is_trusted_on_first_use_and_refused_once_it_changes(scratch, repo, sshd, caplog):
    files = Files(scratch, [f"{sshd.url}{repo.path}"], gitfs_privkey=sshd.key)
    assert "on first use" in caplog.text
    sshd.change_host_keys()
    repo.commit({"a": "2"})
    files.update()
    assert files.read("a") == b"1"
    assert "has changed" in caplog.text
    ssh_keygen("-R", f"[{HOST}]:{sshd.port}", "-f", files.cache / "known_hosts")
    files.update()
    assert files.read("a") == b"2"


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
def test_strict_host_keys_need_an_entry_which_may_be_hashed(scratch, repo, sshd, caplog, kind):
    opts = {"gitfs_privkey": sshd.key, "hotpath_git_strict_host_keys": True}
    files = Files(scratch, [f"{sshd.url}{repo.path}"], **opts)
    assert files.files() == []
    assert "is unknown" in caplog.text
    known_hosts = scratch / ".ssh/known_hosts"
    known_hosts.write_text(sshd.known_hosts_line(kind))
    ssh_keygen("-H", "-f", known_hosts)
    known_hosts.write_text(f"a line that makes no sense\n{known_hosts.read_text()}")
    files.update()
    assert files.read("a") == b"1"
    sshd.change_host_keys()
    files.update()
    assert f"does not match the one in {known_hosts}" in caplog.text


@pytest.mark.parametrize(("port_22", "own_port"), [("rsa", None), ("ed25519", "ecdsa")])
def test_an_entry_for_port_22_does_not_choose_the_key_of_another_port(
    scratch, repo, sshd, port_22, own_port
):
    make_key(scratch / "other", port_22)
    lines = f"{HOST} {(scratch / 'other.pub').read_text()}"
    lines += sshd.known_hosts_line(own_port) if own_port else ""
    (scratch / ".ssh/known_hosts").write_text(lines)
    assert Files(scratch, [f"{sshd.url}{repo.path}"], gitfs_privkey=sshd.key).files() == ["a"]


@pytest.mark.parametrize("rate", [0, 20], ids=["silent", "trickling"])
@pytest.mark.usefixtures("git_transport")
def test_a_stalled_remote_ends_at_the_timeout(scratch, repo, certificate, sshd, caplog, rate):
    with (
        GitDaemon(scratch) as daemon,
        HttpServer(scratch, certificate=certificate) as server,
        Relay(daemon.port, rate) as git,
        Relay(server.port, rate) as https,
        Relay(sshd.port, rate) as ssh,
    ):
        remotes = [
            f"git://{HOST}:{git.port}/repo",
            f"https://{HOST}:{https.port}/repo",
            f"ssh://{sshd.user}@{HOST}:{ssh.port}{repo.path}",
        ]
        files = Files(scratch, remotes, hotpath_git_timeout=1, gitfs_privkey=sshd.key)
    assert caplog.text.count("hotpath_git_timeout") == 3
    wait_for(lambda: not files.cached("incoming", "update.lk"), "the fetches to clear up")


@pytest.mark.usefixtures("git_transport")
def test_a_slow_clone_outlasts_the_timeout_and_a_runner_waits_for_it(scratch, repo):
    repo.commit({"a": (content := random.Random(0).randbytes(320_000))})
    with GitDaemon(scratch) as daemon, Relay(daemon.port, 20_000) as relay:
        url = f"git://{HOST}:{relay.port}/repo"
        files = Files(scratch, [url], update=False, hotpath_git_timeout=10)
        (first := threading.Thread(target=files.update)).start()
        wait_for(lambda: relay.connections, "the clone to start")
        files.update()
        served = files.read("a")
        first.join()
    assert served == content


def read_as_a_reactor_does(files, path):
    opts = {**files.opts, "file_client": "local"}
    opts.pop("__fs_update", None)  # Later Salts set this, and so skip the update.
    channel = salt.fileclient.FSClient(opts).channel
    return channel.fs.serve_file({"path": path, "saltenv": "base", "loc": 0})["data"]


def test_a_masters_file_client_does_not_wait_for_an_update(scratch, repo):
    with GitDaemon(scratch) as daemon, Relay(daemon.port) as relay, ThreadPoolExecutor() as pool:
        files = Files(scratch, [f"git://{HOST}:{relay.port}/repo"], hotpath_git_timeout=3600)
        relay.rate, before = 0, relay.connections
        try:
            pool.submit(files.update)
            wait_for(lambda: relay.connections > before, "the update to hang")
            assert pool.submit(read_as_a_reactor_does, files, "a").result(60) == "1"
        finally:
            relay.rate = None


def test_a_masters_file_client_leaves_a_stalled_remote_alone(scratch, repo):
    with GitDaemon(scratch) as daemon, Relay(daemon.port, 0) as hung:
        remotes = [f"git://{HOST}:{hung.port}/repo", repo.url]
        Files(scratch, remotes, hotpath_git_timeout=3)
        wait_for(lambda: hung.connections, "the relay to count the stalled fetch")
        files = Files(scratch, remotes, update=False)
        repo.commit({"a": "2"})
        assert read_as_a_reactor_does(files, "a") == "2"
        assert hung.connections == 1


@pytest.mark.usefixtures("git_transport")
def test_a_hung_remote_holds_up_neither_other_remotes_nor_readers(scratch, repo):
    other = Repository(scratch / "other", {"b": "1"})
    with GitDaemon(scratch) as daemon, Relay(daemon.port) as relay:
        files = Files(scratch, [f"git://{HOST}:{relay.port}/repo", other.url])
        relay.rate = 0
        repo.commit({"a": "2"})
        other.commit({"b": "2"})
        (updater := threading.Thread(target=files.update)).start()
        wait_for(lambda: files.serves("b", "2"), "the healthy remote")
        assert files.read("a") == b"1"
        assert updater.is_alive()
        relay.rate = None
        updater.join()
    assert files.read("a") == b"2"


def test_no_more_remotes_are_fetched_at_once_than_allowed(scratch, repo):
    with GitDaemon(scratch) as daemon, Relay(daemon.port, 0) as relay:
        remotes = [remote(f"git://{HOST}:{relay.port}/repo", name=name) for name in "abcde"]
        files = Files(scratch, remotes, update=False, hotpath_git_parallel=3)
        (updater := threading.Thread(target=files.update)).start()
        wait_for(lambda: relay.connections >= 3, "three fetches")
        assert len(files.cached("update.lk")) == 3
        relay.rate = None
        updater.join()
    assert relay.connections == 5


def test_the_pillar_runner_fetches_in_parallel(scratch, repo):
    with GitDaemon(scratch) as daemon, Relay(daemon.port, 0) as relay:
        blocks = [{"git": [f"{branch} git://{HOST}:{relay.port}/repo"]} for branch in ("a", "b")]
        opts = master_opts(scratch, ext_pillar=blocks, hotpath_git_timeout=3600)
        with ThreadPoolExecutor() as pool:
            result = pool.submit(salt.loader.runner(opts)["git_pillar.update"])
            try:
                wait_for(lambda: relay.connections == 2, "both fetches")
            finally:
                relay.rate = None
    assert list(result.result().values()) == [True, True]


PROGRAM = """
import pathlib, sys
from tests.support.git_provider import Files
opts = {"gitfs_provider": "hotpath", "gitfs_user": "me", "gitfs_password": "s3cret"}
print(Files(pathlib.Path(sys.argv[1]), [sys.argv[2]], **opts).read("a"))
"""


@pytest.mark.parametrize("bundle", ["ssl/certs/ca-certificates.crt", "pki/tls/certs/ca-bundle.crt"])
def test_the_system_trust_store_and_git_config_apply(scratch, repo, bundle):
    """Tests Debian's layout and Red Hat's, each mounted as ``/etc`` in a namespace."""
    etc = scratch / "etc"
    (etc / bundle).parent.mkdir(parents=True)
    shutil.copy(make_certificate(scratch / "ca.pem"), etc / bundle)
    shutil.copy("/etc/passwd", etc)
    env = {name: value for name, value in os.environ.items() if not name.startswith("SSL_CERT")}
    with HttpServer(scratch, "me:s3cret", scratch / "ca.pem") as server, closed_port() as port:
        alias = f"https://{HOST}:{port}"
        (scratch / ".gitconfig").write_text(f'[url "{server.url}"]\ninsteadOf = {alias}\n')
        with_etc = ["unshare", "-Urm", "sh", "-c", 'mount --bind "$0" /etc && exec "$@"', etc]
        command = [*with_etc, sys.executable, "-c", PROGRAM, scratch, f"{alias}/repo"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.stdout == "b'1'\n", done.stderr


def test_certificates_are_not_read_until_a_remote_needs_them(scratch, repo):
    """The certificate file is a FIFO, so opening it would block for ever."""
    os.mkfifo(scratch / "fifo")
    program = f"""
import os, pathlib, subprocess
from tests.support.git_provider import Files
os.environ.pop("SSL_CERT_DIR", None)
os.environ["SSL_CERT_FILE"] = {str(scratch / "fifo")!r}
print(Files(pathlib.Path({str(scratch)!r}), [{repo.url!r}]).read("a"), flush=True)
subprocess.run(["sh", "-c", "echo $SSL_CERT_FILE $SSL_CERT_DIR"])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    assert printed.split() == ["b'1'", str(scratch / "fifo")]


@pytest.mark.usefixtures("git_transport")
def test_submodules_are_served_at_their_recorded_commits_if_asked(scratch, repo, certificate):
    inner = Repository(scratch / "inner")
    module = Repository(scratch / "module", {"m": "recorded"})
    add_submodule(
        repo, "sub", "../module", add_submodule(module, "in", "../inner", inner.commit({"i": "i"}))
    )
    newer = module.commit({"m": "newer"})
    with HttpServer(scratch, "me:s3cret", certificate) as server:
        entry = remote(f"{server.url}/repo", **LOGIN)
        assert Files(scratch, [entry]).files() == [".gitmodules", "a"]
        files = Files(scratch, [entry], hotpath_git_submodules=True)
        assert (files.read("sub/m"), files.read("sub/in/i")) == (b"recorded", b"i")
        ((_, tree),) = Pillars(scratch, [entry], hotpath_git_submodules=True).trees()
        assert sorted(tree) == files.files()

        repo.commit({"a": "2"})
        add_submodule(repo, "sub", "../module", "1" * 40)
        files.update()
        assert (files.read("a"), files.read("sub/m")) == (b"1", b"recorded")
        add_submodule(repo, "sub", "../module", newer)
        files.update()
        assert (files.read("a"), files.read("sub/m")) == (b"2", b"newer")


@pytest.mark.usefixtures("git_transport")
def test_a_submodule_gets_no_credentials_elsewhere_and_no_local_files(scratch, repo, certificate):
    commit = Repository(scratch / "module").commit({"m": "m"})
    with (
        HttpServer(scratch, "me:s3cret", certificate) as server,
        HttpServer(scratch, "me:s3cret", certificate) as other,
    ):
        add_submodule(repo, "far", f"{other.url}/module", commit)
        add_submodule(repo, "local", str(scratch / "module"), commit)
        files = Files(scratch, [remote(f"{server.url}/repo", **LOGIN)], hotpath_git_submodules=True)
    assert files.files() == [".gitmodules", "a"]
    assert other.logins == []
