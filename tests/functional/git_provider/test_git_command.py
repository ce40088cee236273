"""The ``git`` transport: the user's ways to sign in, Salt's options, and what git may not do."""

import contextlib
import ctypes
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import salt.utils.gitfs

from tests.support.git import Repository, git
from tests.support.git_history import History
from tests.support.git_home import Home
from tests.support.git_locks import FORK
from tests.support.git_provider import TRANSPORT_VARIABLE, Files, add_submodule, remote
from tests.support.git_servers import (
    HOST,
    DumbHttpServer,
    GitDaemon,
    HttpServer,
    Inetd,
    NtlmServer,
    Proxy,
    Relay,
    make_certificate,
    make_key,
    openssh,
)
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

PR_SET_DUMPABLE = 4
BUILTIN = {"hotpath_git_transport": "builtin"}
FIX = "hotpath_git_remotes: {<its URL or name>: {transport: git}}"


@pytest.fixture(autouse=True)
def home(scratch, monkeypatch):
    monkeypatch.setenv(TRANSPORT_VARIABLE, "git")
    return Home(scratch, monkeypatch)


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", {"a": "1"})


@pytest.fixture
def https(scratch, home):
    certificate = make_certificate(scratch / "trusted.pem")
    with HttpServer(scratch, "me:s3cret", certificate) as server:
        home.git_config(f"http.{server.url}.sslCAInfo", str(certificate))
        yield server


def assert_updates(files, repo):
    repo.commit({"a": (text := os.urandom(4).hex())})
    files.update()
    assert files.read("a") == text.encode()


def command_lines(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(" ".join(process.cmdline()))
    return [line for line in found if line]


def test_an_alias_a_jump_host_and_a_shared_connection(scratch, repo, home, sshd):
    home.known_hosts.write_text(sshd.known_hosts_line("ed25519"))
    home.ssh_config(
        *("Host states", "ProxyJump jump", "ControlMaster auto", "ControlPersist 120"),
        f"ControlPath {scratch}/control",
        *("Host states jump", f"HostName {HOST}", f"Port {sshd.port}", f"User {sshd.user}"),
        f"IdentityFile {sshd.key}",
    )
    try:
        files = Files(scratch, [f"states:{repo.path}"])
        (sshd.folder / "allowed").unlink()
        assert_updates(files, repo)
    finally:
        subprocess.run([openssh("ssh"), "-F", scratch / ".ssh/config", "-qO", "exit", "states"])


def jump_through(home, sshd, port, *options):
    """Make ``states`` an alias of `sshd`, behind a jump host that is the same sshd at `port`."""
    home.known_hosts.write_text(f"sshd {(sshd.folder / 'ed25519.pub').read_text()}")
    home.ssh_config(
        *("Host states", "ProxyJump jump", f"Port {sshd.port}", "Host jump", f"Port {port}"),
        *("Host states jump", f"HostName {HOST}", f"User {sshd.user}", "HostKeyAlias sshd"),
        *(f"IdentityFile {sshd.key}", *options),
    )


def test_keep_alives_through_a_jump_host_are_no_progress(scratch, repo, home, sshd, caplog):
    """The server's messages are below the least rate, until each hop has added its own bytes."""
    hook = home.script(
        "hook", "for _ in $(seq 300); do echo Waiting for a worker >&2; sleep 0.2; done"
    )
    (scratch / "server").write_text(f"[uploadpack]\npackObjectsHook = {hook}\n")
    config = sshd.folder / "config"
    settings = (
        f"ClientAliveInterval 1\nClientAliveCountMax 99\nSetEnv GIT_CONFIG_GLOBAL={scratch}/server "
    )
    config.write_text(config.read_text().replace("SetEnv ", settings))
    jump_through(home, sshd, sshd.port, "ServerAliveInterval 1", "ServerAliveCountMax 99")
    Files(scratch, [f"states:{repo.path}"], hotpath_git_timeout=4)
    assert "hotpath_git_timeout" in caplog.text


def test_one_slow_packet_through_a_jump_host_is_progress(scratch, repo, home, sshd):
    """ssh hands git nothing until a whole packet, of up to 32 kB, has arrived."""
    repo.commit({"big": random.Random(0).randbytes(30_000)})
    with Relay(sshd.port, 4000) as relay:
        jump_through(home, sshd, relay.port)
        files = Files(scratch, [f"states:{repo.path}"], hotpath_git_timeout=6)
    assert files.files() == ["a", "big"]


def test_a_token_that_a_credential_helper_rotates(scratch, repo, home, https, caplog):
    (scratch / "more").write_text(
        "[credential]\nhelper = !printf 'username=me\\\\npassword=%s\\\\n' $(cat ~/token) && :\n"
        f'[url "{https.url}/"]\ninsteadOf = work:\n'
    )
    home.git_config("include.path", "~/more")
    (scratch / "token").write_text("s3cret")
    files = Files(scratch, ["work:repo"])
    assert files.read("a") == b"1"
    https.login = "me:rotated"
    files.update()
    assert "Authentication failed" in caplog.text
    (scratch / "token").write_text("rotated")
    assert_updates(files, repo)
    assert Files(scratch, [f"https://me@{HOST}:{https.port}/repo"]).files() == ["a"]


def test_a_token_may_be_the_only_login_in_a_url(scratch, repo, https):
    https.login = "t0ken:"
    assert Files(scratch, [f"https://t0ken@{HOST}:{https.port}/repo"]).files() == ["a"]


def test_no_secret_is_on_a_command_line_or_stored(scratch, repo, home, https):
    def note_command_lines(*request):
        seen.extend(command_lines(psutil.Process().children(recursive=True)))
        return run_git(*request)

    seen, run_git = [], https.run_git
    https.run_git = note_command_lines
    home.git_config("credential.helper", "store")
    home.git_config("url./nowhere/.insteadOf", f"{https.url}/repo.git")
    shutil.copytree(repo.path, scratch / "repo.git")
    with Proxy("you:s3cret") as proxy:
        for entry in (
            f"https://me:s3cret@{HOST}:{https.port}/repo.git",
            remote(f"{https.url}/repo", user="me", password="s3cret"),
        ):
            files = Files(scratch, [entry], gitfs_proxy=f"you:s3cret@{HOST}:{proxy.port}")
            assert files.read("a") == b"1"
    assert any("remote-http" in line for line in seen)
    assert "s3cret" not in repr(seen)
    assert not (scratch / ".git-credentials").exists()


def test_ssl_verify_overrides_a_general_setting_of_gits(scratch, repo, home):
    home.git_config("http.sslVerify", "false")
    with HttpServer(scratch, certificate=make_certificate(scratch / "unknown.pem")) as server:
        assert Files(scratch, [f"{server.url}/repo"]).files() == []


@pytest.mark.parametrize("written", ["nowhere", "globally", "for the remote"])
def test_in_place_of_gitcli_only_a_written_ssl_verify_overrides_gits(
    scratch, repo, home, monkeypatch, written
):
    for version in ("PYGIT2_VERSION", "GITPYTHON_VERSION"):
        monkeypatch.setattr(salt.utils.gitfs, version, None)
    home.git_config("http.sslVerify", "false")
    (scratch / "master").write_text("gitfs_ssl_verify: true" if written == "globally" else "")
    options = {"ssl_verify": True} if written == "for the remote" else {}
    with HttpServer(scratch, certificate=make_certificate(scratch / "unknown.pem")) as server:
        entry = remote(f"{server.url}/repo", **options)
        files = Files(scratch, [entry], conf_file=str(scratch / "master"))
    assert files.files() == (["a"] if written == "nowhere" else [])


def test_a_key_in_an_agent(scratch, repo, home, sshd, monkeypatch):
    home.known_hosts.write_text(sshd.known_hosts_line("ed25519"))
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket := scratch / "agent"))
    with subprocess.Popen([openssh("ssh-agent"), "-Da", socket], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            files = Files(scratch, [f"{sshd.url}{repo.path}"])
            assert files.files() == []
            subprocess.run([openssh("ssh-add"), "-q", sshd.key], check=True)
            assert_updates(files, repo)
        finally:
            agent.kill()


def test_only_an_http_url_has_a_query_or_a_fragment(scratch):
    Repository(scratch / "c#", {"a": "1"})
    with GitDaemon(scratch) as daemon:
        assert Files(scratch, [f"{daemon.url}/c#"]).files() == ["a"]


def test_an_unknown_host_is_refused_without_a_prompt(
    scratch, repo, home, sshd, caplog, monkeypatch
):
    monkeypatch.setenv("DISPLAY", "none")
    monkeypatch.setenv("SSH_ASKPASS", home.script("dialog", f"touch {scratch}/asked; echo yes"))
    home.ssh_config(f"IdentityFile {sshd.key}")
    url = f"{sshd.url}{repo.path}"
    assert Files(scratch, [url]).files() == []
    assert "Host key verification failed" in caplog.text
    assert not (scratch / "asked").exists()
    (listed := scratch / "the site's hosts").write_text(sshd.known_hosts_line("ecdsa"))
    assert Files(scratch, [url], hotpath_git_known_hosts=str(listed)).files() == ["a"]


def test_with_a_privkey_a_host_is_trusted_on_first_use(scratch, repo, home, sshd, caplog):
    key = sshd.allow(make_key(scratch / "my key", passphrase="it's $ecret"))
    entry = remote(f"{sshd.url}{repo.path}", privkey=key, passphrase="it's $ecret")
    home.ssh_config("StrictHostKeyChecking yes")
    assert Files(scratch, [entry]).files() == []
    home.ssh_config("StrictHostKeyChecking no")
    assert Files(scratch, [entry], hotpath_git_strict_host_keys=True).files() == []
    home.ssh_config()
    files = Files(scratch, [entry])
    assert files.read("a") == b"1"
    assert "on first use" in caplog.text
    sshd.change_host_keys()
    files.update()
    assert "has changed" in caplog.text


def test_a_host_key_that_builtin_has_remembered_stays_in_force(scratch, repo, sshd, caplog):
    entry = remote(f"{sshd.url}{repo.path}", privkey=sshd.key)
    Files(scratch, [entry], **BUILTIN)
    sshd.change_host_keys()
    Files(scratch, [entry])
    assert "has changed" in caplog.text


@pytest.mark.parametrize(
    "algorithm", ["HostKeyAlgorithms ssh-rsa", "KexAlgorithms diffie-hellman-group14-sha1"]
)
def test_a_server_with_only_sha1_needs_git(scratch, repo, home, sshd, caplog, algorithm):
    with (sshd.folder / "config").open("a") as config:
        config.write(f"HostKey {make_key(sshd.folder / 'rsa', 'rsa')}\n{algorithm}\n")
    entry = remote(f"{sshd.url}{repo.path}", privkey=sshd.key)
    assert Files(scratch, [entry], **BUILTIN).files() == []
    assert "only SHA-1" in caplog.text
    assert FIX in caplog.text
    line = algorithm.replace(" ", " +")
    assert line in caplog.text
    home.ssh_config(line)
    assert Files(scratch, [entry]).files() == ["a"]


@pytest.mark.parametrize("scheme", ["NTLM", "Negotiate"])
def test_a_server_with_only_windows_logins_needs_git(scratch, repo, caplog, scheme):
    with NtlmServer(scratch, scheme) as server:
        entry = remote(f"{server.url}/repo", user="me", password="s3cret", insecure_auth=True)
        assert Files(scratch, [entry], **BUILTIN).files() == []
        assert "NTLM or Negotiate" in caplog.text
        assert FIX in caplog.text
        if scheme == "NTLM":
            assert Files(scratch, [entry]).files() == ["a"]


def test_a_remote_helper_and_dumb_http_leave_only_packs(scratch, repo, home, monkeypatch):
    def assert_only_packs(files):
        (published,) = files.cache.glob("git-v1/*/*/repo-*")
        found = {path.suffix or path.name for path in published.rglob("*") if path.is_file()}
        assert found == {".pack", ".idx", "HEAD", "config", "packed-refs", "refcounts"}

    home.script("bin/git-remote-site", 'exec git remote-ext "$1" "git %s $2"')
    monkeypatch.setenv("PATH", f"{scratch}/bin:{os.environ['PATH']}")
    assert_updates(files := Files(scratch, [f"site::{repo.path}"]), repo)
    assert_only_packs(files)
    with DumbHttpServer(repo) as server:
        assert_updates(files := Files(scratch, [remote(server.url, depth=1)]), repo)
    assert_only_packs(files)


def test_nothing_in_the_environment_or_the_config_runs_or_redirects_git(
    scratch, repo, home, monkeypatch
):
    mark = home.script("hooks/reference-transaction", f"touch {scratch}/ran")
    for key, value in {
        "core.hooksPath": f"{scratch}/hooks",
        "core.fsmonitor": mark,
        "core.alternateRefsCommand": mark,
        "fetch.unpackLimit": "1000",
        "protocol.allow": "always",
        "protocol.ext.allow": "always",
        "url.ext::" + mark + " .insteadOf": "short:",
    }.items():
        home.git_config(key, value)
    before = sorted(repo.path.rglob("*"))
    for name in ("GIT_DIR", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_NAMESPACE"):
        monkeypatch.setenv(name, str(repo.path / ".git"))
    files = Files(scratch, [f"ext::{mark}", "short:x", f"ssh://-oProxyCommand={mark}/x", repo.url])
    assert files.files() == ["a"]
    assert not (scratch / "ran").exists()
    assert sorted(repo.path.rglob("*")) == before


def test_a_submodule_cannot_name_a_command(scratch, repo, home, caplog):
    mark = home.script("mark", f"touch {scratch}/ran")
    home.git_config("protocol.allow", "always")
    for number, url in enumerate([f"ext::{mark}", "site::x", "ssh://`x`@127.0.0.1:1/x", "-x:y"]):
        add_submodule(repo, f"m{number}", url, "1" * 40)
    assert Files(scratch, [repo.url], hotpath_git_submodules=True).files() == [".gitmodules", "a"]
    assert caplog.text.count("a submodule's URL may not") == 3
    assert not (scratch / "ran").exists()


def test_a_proxy_cannot_add_to_gits_config(scratch, caplog):
    entry = remote(f"http://{HOST}:1/repo", proxy=f"a:b@{HOST}:1.helper=!true #")
    assert Files(scratch, [entry]).files() == []
    assert "its proxy is not a valid URL" in caplog.text


def test_a_switch_keeps_the_cache_and_an_idle_update_runs_git_once(
    scratch, repo, home, monkeypatch
):
    with GitDaemon(scratch) as daemon:
        before = Files(scratch, [f"{daemon.url}/repo"], **BUILTIN).cached("repo-", "pack-")
        home.script("bin/git", f'echo "$1" >>{scratch}/runs; exec {shutil.which("git")} "$@"')
        with monkeypatch.context() as patch:
            patch.setenv("PATH", f"{scratch}/bin:{os.environ['PATH']}")
            daemon.command[0] = shutil.which("git", path=os.environ["PATH"].split(":", 1)[1])
            files = Files(scratch, [f"{daemon.url}/repo"], update=False)
            (scratch / "runs").write_text("")
            files.update()
        assert (scratch / "runs").read_text() == "ls-remote\n"
        assert files.cached("repo-", "pack-") == before
        assert_updates(files, repo)
        assert_updates(Files(scratch, [f"{daemon.url}/repo"], **BUILTIN), repo)


def test_a_ref_that_moves_between_the_listing_and_the_fetch(scratch, repo, home):
    home.git_config("protocol.version", "0")
    first, second = repo.commit({"a": "2"}), repo.commit({"a": "3"})
    repo.git("update-ref", "refs/heads/master", first)
    move = f"git -C {repo.path} update-ref refs/heads/master {second}"
    serve = f"exec git daemon --inetd --export-all --base-path={scratch}"
    with Inetd([home.script("serve", f"mkdir {scratch}/listed || {move}; {serve}")]) as server:
        assert Files(scratch, [f"git://{HOST}:{server.port}/repo"]).read("a") == b"3"


def test_a_server_that_is_itself_shallow(scratch, repo):
    repo.commit({"a": "2"})
    git(scratch, "clone", "--quiet", "--depth=1", repo.url, "shallow")
    repo.path = scratch / "shallow"
    assert_updates(Files(scratch, [str(repo.path)]), repo)


def test_a_slow_listing_and_a_slow_pack_over_http_outlast_the_timeout(scratch):
    repo = History(scratch / "repo")
    repo.push("master", files={"big": random.Random(0).randbytes(320_000)})
    tip = repo.tip()
    lines = (f"{tip} refs/heads/{number:0200}\n" for number in range(1300))
    (repo.path / ".git/packed-refs").write_text("".join(lines))
    with HttpServer(scratch) as server, Relay(server.port, 40_000) as relay:
        files = Files(scratch, [f"http://{HOST}:{relay.port}/repo"], hotpath_git_timeout=6)
    assert len(files.envs()) == 1301


def test_a_slow_pack_over_dumb_http_outlasts_the_timeout(scratch, repo):
    def update():
        # Dropping root does this to a master, and it restricts access to the master's /proc.
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
        files.update()

    repo.commit({"big": random.Random(0).randbytes(400_000)})
    repo.git("repack", "-adq")
    with DumbHttpServer(repo) as server, Relay(server.port, 40_000) as relay:
        url = f"http://{HOST}:{relay.port}"
        files = Files(scratch, [url], update=False, hotpath_git_timeout=6)
        (updater := FORK.Process(target=update, daemon=True)).start()
        updater.join()
    assert files.files() == ["a", "big"]


@pytest.mark.parametrize("end", ["timeout", "kill"])
def test_git_dies_with_its_children(scratch, home, end):
    def update():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        files.update()

    pid_file = scratch / "pid"
    loop = f"trap '' TERM HUP; echo $$ >{pid_file}; while cat {sys.executable}; do sleep 1; done"
    home.git_config("core.sshCommand", home.script("wrapper", f"({loop}) >/dev/null"))
    timeout = 6 if end == "timeout" else 3600
    files = Files(scratch, ["alias:repo"], update=False, hotpath_git_timeout=timeout)
    (updater := FORK.Process(target=update, daemon=True)).start()
    wait_for(lambda: pid_file.exists() and pid_file.read_text(), "git to hang")
    family = psutil.Process(updater.pid).children(recursive=True)
    if end == "kill":
        updater.kill()
    updater.join()
    wait_for(lambda: not command_lines(family), "git and its children to die")


def test_git_works_though_salt_ignores_its_children(scratch, repo):
    def update():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.umask(0o077)
        files.update()

    files = Files(scratch, [repo.url], update=False)
    (updater := FORK.Process(target=update, daemon=True)).start()
    updater.join()
    assert files.read("a") == b"1"


def test_root_fetches_into_another_users_cache(scratch, repo):
    as_own_root = [] if os.geteuid() == 0 else ["unshare", "--map-auto", "--map-root-user"]
    subprocess.run([*as_own_root, sys.executable, "-m", __name__, scratch], check=True)


def fetch_as_guest(folder):
    cache, temporary, uid = folder / "cache", folder / "tmp", 1234
    for path in (cache, temporary):
        path.mkdir()
    os.environ["TMPDIR"] = str(temporary)
    folder.chmod(0o755)
    os.chown(cache, uid, uid)
    try:
        repo = Repository(folder / "private", {"a": "1"})
        repo.path.chmod(0o700)
        assert_updates(files := Files(folder, [repo.url]), repo)
        assert {path.lstat().st_uid for path in files.cache.rglob("*")} == {uid}
        assert not any(temporary.iterdir())
    finally:
        shutil.rmtree(cache)


if __name__ == "__main__":
    fetch_as_guest(Path(sys.argv[1]))
