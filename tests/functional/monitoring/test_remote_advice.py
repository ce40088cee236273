"""The doctor's advice for a failing remote, on real failures under each transport and provider."""

import ctypes
import os
import struct

import pytest

from saltext.hotpath._monitoring import remote_advice
from tests.support.git import PROVIDERS
from tests.support.git_locks import Cache, Child
from tests.support.git_provider import TRANSPORTS, remote
from tests.support.git_servers import (
    HOST,
    GitDaemon,
    HttpServer,
    Sshd,
    closed_port,
    make_certificate,
    make_key,
    openssh,
)
from tests.support.monitoring import findings

pytestmark = pytest.mark.oldest_and_newest

PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH = 24, 1, 2


class Refusing(HttpServer):
    """Answers each request with the HTTP status `code`."""

    def __init__(self, code):
        self.code = code
        super().__init__(None)

    def run_git(self, *_):
        return b"Status: %d\r\n\r\n" % self.code


@pytest.fixture(params=[*TRANSPORTS, *PROVIDERS])
def cache(request, scratch, monkeypatch):
    monkeypatch.setenv("HOME", str(scratch))
    monkeypatch.setenv("GIT_TERMINAL_PROMPT", "0")
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    settings = {"conf_file": None, "pidfile": "", "fileserver_backend": ["gitfs"]}
    if request.param in PROVIDERS:
        return Cache(scratch, "gitfs", request.param, **settings)
    return Cache(scratch, "gitfs", "hotpath", hotpath_git_transport=request.param, **settings)


def advice(cache, url, **options):
    cache.remotes[0] = remote(url, **options)
    cache.open().fetch_remotes()
    (finding,) = findings(cache.opts, "remote_failing")
    return finding["fix"]


def test_a_port_that_is_closed(cache):
    with closed_port() as port:
        assert "is running" in advice(cache, f"http://{HOST}:{port}/certificate.git")


def test_a_local_repository_that_is_missing(cache, scratch):
    assert "exists at that path" in advice(cache, f"file://{scratch}/missing")


@pytest.mark.parametrize("cache", TRANSPORTS, indirect=True)
def test_a_repository_that_gits_daemon_does_not_export(cache, scratch):
    with GitDaemon(scratch) as server:
        assert "no such repository" in advice(cache, f"{server.url}/missing")


@pytest.mark.parametrize(
    ("code", "expected"),
    [(403, "read access"), (404, "no such repository"), (429, "less often"), (503, "server's")],
)
def test_an_http_status(cache, code, expected):
    with Refusing(code) as server:
        assert expected in advice(cache, f"{server.url}/upstream")


def test_a_login_that_is_missing(cache, scratch):
    with HttpServer(scratch, login="me:secret") as server:
        assert "password or token" in advice(cache, f"{server.url}/upstream")


def test_a_certificate_that_is_not_trusted(cache, scratch):
    with HttpServer(scratch, certificate=make_certificate(scratch / "own.pem")) as server:
        assert "certificate" in advice(cache, f"{server.url}/upstream")


# GitPython drops the line that names the cause, and pygit2 does not verify this host.
@pytest.mark.parametrize(
    ("cache", "takes_key"), [("builtin", True), ("git", False)], indirect=["cache"]
)
def test_an_ssh_key_that_is_refused_and_a_host_key_that_changes(
    cache, takes_key, scratch, monkeypatch
):
    key = make_key(scratch / "key")
    with Sshd(scratch / "sshd") as sshd:
        sshd.allow(make_key(scratch / "other"))
        (scratch / ".ssh").mkdir()
        known = scratch / ".ssh" / "known_hosts"
        known.write_text(sshd.known_hosts_line("ed25519") + sshd.known_hosts_line("ecdsa"))
        # ssh ignores HOME.
        ssh = f"{openssh('ssh')} -F none -o UserKnownHostsFile={known} -o BatchMode=yes -i {key}"
        monkeypatch.setenv("GIT_SSH_COMMAND", ssh)
        url = f"{sshd.url}{cache.upstream.path}"
        options = {"privkey": str(key), "pubkey": f"{key}.pub"} if takes_key else {}
        assert "public key" in advice(cache, url, **options)
        sshd.change_host_keys()
        assert "host key has changed" in advice(cache, url, **options)


@pytest.mark.parametrize("closed", ["upstream", "cache"])
def test_a_folder_that_the_user_may_not_use(cache, scratch, closed):
    git = cache.open()
    git.fetch_remotes()
    cache.upstream.commit({"new": "1"})
    top = scratch / closed
    if closed == "cache" and cache.opts["gitfs_provider"] in PROVIDERS:
        # A stock provider's fetch is recorded only once it has its lock.
        (top,) = top.glob("gitfs/**/objects")
    folders = [folder for folder, _, _ in os.walk(top)]

    def fetch():
        # Make modes apply to root: take its capabilities from this process and from git.
        libc = ctypes.CDLL(None)
        for capability in (CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH):
            libc.prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)
        assert libc.capset(struct.pack("Ii", 0x2008_0522, 0), bytes(24)) == 0
        git.fetch_remotes()

    for folder in reversed(folders):
        os.chmod(folder, 0 if closed == "upstream" else 0o500)
    with Child(fetch) as child:
        child.wait()
    for folder in folders:
        os.chmod(folder, 0o700)
    (finding,) = findings(cache.opts, "remote_failing")
    assert "user has permission" in finding["fix"] or "user permission" in finding["fix"], finding
    assert "URL" not in finding["fix"]


@pytest.mark.parametrize(
    ("url", "error", "expected"),
    [
        ("https://h/r", "fatal: unable to access 'https://h/r/': Could not resolve host: h", "DNS"),
        (
            "https://h/r",
            "failed to resolve address for ssl.example: Name or service not known",
            "DNS",
        ),
        ("git@h:r", "ssh: connect to host h port 22: Connection timed out", "does not answer"),
        ("git@h:r", "remote rejected authentication: Failed getting response", "public key"),
        ("git@h:r", "ERROR: Permission to org/r.git denied to deploy.", "read access"),
        ("git@h:r", "ERROR: Repository not found.", "no such repository"),
        ("git@h:r", "failed to lock `/c/update.lk`: Permission denied (os error 13)", "cachedir"),
        ("git@h:r", "Host key verification failed.", "known_hosts"),
        ("git@h:r", 'Load key "/k": bad permissions | Permission denied (publickey).', "alone"),
        ("https://h/r", "fatal: Authentication failed for 'https://h/r/'", "password or token"),
        ("https://h/r", "CONNECT tunnel failed, response 407", "proxy"),
        ("https://h/r", "fatal: write error: No space left on device", "Free some space"),
        (
            "https://h/r",
            "timed out: the remote sent next to nothing (hotpath_git_timeout)",
            "raise",
        ),
        ("https://h/r", "SSL_read: Connection reset by peer, errno 104", "connection broke"),
        (
            "https://h/r",
            "NTLM, which the builtin transport does not support. Use",
            "transport: git",
        ),
        ("/srv/r", "fatal: detected dubious ownership in repository at '/srv/r'", "safe.directory"),
        ("https://h/permission-denied", "https://h/certificate is odd", "ls-remote"),
    ],
)
def test_causes_that_need_another_machine_or_user(url, error, expected):
    assert expected in remote_advice.fix({"url": url, "last_error": error})
