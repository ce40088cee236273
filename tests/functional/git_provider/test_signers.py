"""With signers, only what one of their keys has signed is served."""

import json
import os
import shutil

import psutil
import pytest
import salt.fileserver.gitfs
import salt.runners.winrepo
import salt.utils.gitfs

from saltext.hotpath._core import alerts
from saltext.hotpath._git import health
from saltext.hotpath._monitoring import rollback, signature_checks
from tests.support.daemons import scratch_folder
from tests.support.git import Repository, declared_options, pillar_files
from tests.support.git_provider import (
    Files,
    Pillars,
    add_submodule,
    files_under,
    master_opts,
    plumb,
    remote,
)
from tests.support.git_servers import GitDaemon
from tests.support.git_signing import Keyring, PgpKey, SshKey

pytestmark = pytest.mark.oldest_and_newest


@pytest.fixture(scope="module")
def keys():
    with scratch_folder() as folder, Keyring(folder / "gpg") as keyring:
        yield {
            **{name: SshKey(folder / name) for name in ("ssh", "other_ssh")},
            **{name: PgpKey(keyring, name) for name in ("pgp", "other_pgp")},
            "expired": PgpKey(keyring, "expired", expired=True),
        }


@pytest.fixture
def key(keys):
    return keys["ssh"]


@pytest.fixture
def allowed(scratch, key):
    (scratch / "signers").write_bytes(key.allowed())
    return scratch / "signers"


@pytest.fixture
def signed(allowed):
    """The options that require the signatures."""
    return {"hotpath_git_signers": str(allowed)}


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo")


@pytest.fixture(params=["path", "server"])
def url(request, scratch, repo, git_transport):
    if request.param == "path":
        yield repo.url
    else:
        with GitDaemon(scratch) as daemon:
            yield f"{daemon.url}/repo"


@pytest.fixture
def calls(scratch, monkeypatch):
    """A function that returns how often ssh-keygen has been asked to verify."""
    (scratch / "bin").mkdir()
    log, program = scratch / "calls", scratch / "bin" / "ssh-keygen"
    program.write_text(f'#!/bin/sh\necho "$2" >>{log}\nexec {shutil.which("ssh-keygen")} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    log.touch()
    return lambda: log.read_text().count("verify")


def refused(site):
    """Return the reason for each refused ref of the first remote."""
    found = health.remotes(site.opts)[0].signatures["refused"]
    return {one["ref"]: one["reason"] for one in found}


def take_alerts(site):
    found = []
    for path in alerts.spool(site.opts).glob("*.json"):
        found.append(json.loads(path.read_text())["tag"])
        path.unlink()
    return [tag for tag in found if "signature" in tag]


def test_a_ref_stays_until_a_signed_commit_comes(scratch, repo, url, key, signed, caplog):
    good = key.commit(repo, {"a": "1"})
    files = Files(scratch, [url], sock_dir=str(scratch / "s"), **signed)
    alerts.spool(files.opts).mkdir(parents=True)
    bad = repo.commit({"a": "bad"})
    repo.git("branch", "new")
    repo.git("switch", "--quiet", "--create", "dev")
    key.commit(repo, {"a": "dev"})
    repo.git("switch", "--quiet", "master")
    files.update()
    assert (files.read("a"), files.read("a", "dev")) == (b"1", b"dev")
    assert (files.envs(), files.files("new")) == (["base", "dev"], [])
    assert refused(files) == dict.fromkeys(["refs/heads/master", "refs/heads/new"], "is not signed")
    assert f"refs/heads/master stays at {good}, since {bad} is not signed" in caplog.text
    assert take_alerts(files) == ["git/signature/refused"]
    files.update()
    assert take_alerts(files) == []

    repo.git("branch", "--delete", "new")
    key.commit(repo, {"a": "2"})
    files.update()
    assert (files.read("a"), refused(files)) == (b"2", {})
    assert take_alerts(files) == ["git/signature/recovered"]


@pytest.mark.parametrize("depth", [0, 1])
def test_a_signed_tag_counts_only_for_its_own_name(scratch, repo, url, key, signed, depth):
    key.commit(repo, {"a": "1"})
    repo.git("tag", "--annotate", "--message", "Of a signed commit", "plain")
    files = Files(scratch, [remote(url, depth=depth)], **signed)
    repo.commit({"a": "2"})
    files.update()
    key.tag(repo, "v1")  # Its commit is in the cache already.
    repo.git("tag", "light")
    repo.git("update-ref", "refs/tags/prod/v1", "refs/tags/v1")
    files.update()
    assert (files.envs(), files.read("a"), files.read("a", "v1")) == (
        ["base", "plain", "v1"],
        b"1",
        b"2",
    )
    assert "another name" in refused(files)["refs/tags/prod/v1"]

    repo.commit({"a": "3"})
    repo.git("tag", "--force", "--annotate", "--message", "Unsigned", "v1")
    files.update()
    assert files.read("a", "v1") == b"2"


@pytest.mark.parametrize(
    ("signer", "listed", "reason"),
    [
        ("ssh", lambda keys: keys["ssh"].public.encode(), None),
        ("ssh", lambda keys: keys["ssh"].allowed('namespaces="git"'), None),
        ("ssh", lambda keys: keys["ssh"].allowed('namespaces="file"'), "may not sign for git"),
        ("ssh", lambda keys: keys["ssh"].allowed('valid-before="20200101"'), "not valid then"),
        ("ssh", lambda keys: keys["ssh"].allowed('valid-after="20200101"'), None),
        ("ssh", lambda keys: keys["ssh"].allowed("cert-authority"), "not listed"),
        ("ssh", lambda keys: keys["other_ssh"].allowed(), "not listed"),
        ("ssh", lambda keys: keys["pgp"].allowed(), "no SSH key is listed"),
        ("ssh", lambda _: b"# Nobody\n", "list no key"),
        ("pgp", lambda keys: keys["other_pgp"].allowed() + keys["pgp"].allowed(), None),
        ("pgp", lambda keys: keys["pgp"].allowed(armor=False), None),
        ("pgp", lambda keys: keys["other_pgp"].allowed(), "not listed"),
        ("pgp", lambda keys: keys["pgp"].allowed() + keys["pgp"].revocation(), "revoked"),
        ("pgp", lambda keys: keys["ssh"].allowed(), "no OpenPGP key is listed"),
        ("expired", lambda keys: keys["expired"].allowed(), "expired"),
    ],
)
def test_only_a_listed_key_counts(scratch, repo, keys, monkeypatch, signer, listed, reason):
    keys[signer].commit(repo, {"a": "1"})
    (scratch / "listed").write_bytes(listed(keys))
    (scratch / "empty").touch()
    monkeypatch.setenv("GNUPGHOME", str(keys["pgp"].home))
    paths = [str(scratch / "listed"), str(scratch / "empty")]
    files = Files(scratch, [repo.url], hotpath_git_signers=paths)
    assert files.read("a") == (None if reason else b"1")
    assert reason is None or reason in refused(files)["refs/heads/master"]
    assert not files.cached("verify-")
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    assert not [words for words in commands if str(files.cache) in " ".join(words)]


def test_a_certificate_counts_for_the_principals_of_its_authority(scratch, repo, allowed, signed):
    authority = SshKey(scratch / "ca")
    allowed.write_text(f"*@ops cert-authority {authority.public}\n")
    SshKey(scratch / "ann").certified_by(authority, "ann@ops").commit(repo, {"a": "1"})
    files = Files(scratch, [repo.url], **signed)
    SshKey(scratch / "bob").certified_by(authority, "bob@sales").commit(repo, {"a": "2"})
    files.update()
    assert files.read("a") == b"1"


@pytest.mark.parametrize("kind", ["ssh", "pgp"])
def test_an_edited_or_replaced_commit_is_refused(scratch, repo, keys, allowed, signed, kind):
    def store(name, text):
        command = ("hash-object", "-t", "commit", "-w", "--literally", "--stdin")
        repo.git("branch", name, plumb(repo, *command, stdin=text).decode().strip())

    allowed.write_bytes(keys[kind].allowed())
    bad, good = repo.commit({"a": "bad"}), keys[kind].commit(repo, {"a": "1"})
    text = plumb(repo, "cat-file", "commit", good)
    tree = repo.git("rev-parse", f"{bad}^{{tree}}").encode()
    store("edited", b"tree " + tree + text[45:])
    store("x509", text.replace(f"{kind.upper()} SIGNATURE".encode(), b"SIGNED MESSAGE"))
    repo.git("branch", "replaced", bad)
    repo.git("replace", bad, good)
    files = Files(
        scratch,
        [
            remote(
                repo.url,
                refspecs=["refs/heads/*:refs/remotes/origin/*", "refs/replace/*:refs/replace/*"],
            )
        ],
        **signed,
    )
    assert files.envs() == ["base"]
    reasons = refused(files)
    assert "bad" in reasons["refs/heads/edited"]
    assert "X.509" in reasons["refs/heads/x509"]


def test_two_signatures_are_refused_as_in_git(scratch, repo, keys, allowed, signed):
    allowed.write_bytes(keys["pgp"].allowed())
    text = plumb(repo, "cat-file", "commit", repo.commit({"a": "1"}))
    signers = ("-u", keys["pgp"].id, "-u", keys["other_pgp"].id)
    signature = keys["pgp"].gpg("--detach-sign", "--armor", *signers, stdin=text)
    header = b"\ngpgsig " + signature.strip().replace(b"\n", b"\n ") + b"\n\n"
    command = ("hash-object", "-t", "commit", "-w", "--stdin")
    twice = plumb(repo, *command, stdin=text.replace(b"\n\n", header, 1))
    repo.git("reset", "--quiet", twice.decode().strip())
    assert "several" in refused(Files(scratch, [repo.url], **signed))["refs/heads/master"]


def test_a_commit_id_is_served_only_if_that_commit_is_signed(scratch, repo, key, signed):
    old, ancestor = key.commit(repo, pillar_files(n=1)), repo.commit(pillar_files(n=2))
    key.commit(repo, pillar_files(n=3))
    files = Files(scratch, [repo.url], **signed)
    pushed = repo.commit(pillar_files(n=4))
    files.update()
    pillars = Pillars(scratch, [f"__env__ {repo.url}"], **signed)
    assert files.read("data.sls", old) == files.read("data.sls", old[:7]) == b"n: 1\n"
    assert pillars.trees(old) == [(old, pillar_files(n=1))]
    for commit in (ancestor, pushed):
        assert files.read("data.sls", commit) is files.read("data.sls", commit[:7]) is None
        assert files.files(commit) == pillars.trees(commit) == []
        assert "signers" in pillars.compile(commit)["_errors"][0]


@pytest.mark.parametrize("option", ["base", "fallback", "all_saltenvs"])
def test_no_option_leads_to_an_unsigned_commit(scratch, repo, signed, option):
    commit = repo.commit(pillar_files(n=1))
    for ref in (commit, "master", "HEAD", "origin/master"):
        files = Files(scratch, [remote(repo.url, **{option: ref})], **signed)
        assert files.read("data.sls") is files.read("data.sls", "any") is None
        pillars = Pillars(scratch, [remote(f"__env__ {repo.url}", **{option: ref})], **signed)
        assert pillars.trees() == pillars.trees("any") == []


@pytest.mark.parametrize("ref", ["master", "HEAD", "origin/master", "refs/remotes/origin/master"])
def test_pillar_says_why_its_branch_is_refused(scratch, repo, signed, ref):
    repo.commit(pillar_files(n=1))
    assert (
        "is not signed" in Pillars(scratch, [f"{ref} {repo.url}"], **signed).compile()["_errors"][0]
    )


def test_an_older_cache_is_verified_while_its_remote_is_down(scratch, repo, key, signed):
    key.commit(repo, pillar_files(n=1))
    repo.git("switch", "--quiet", "--create", "dev")
    commit = repo.commit(pillar_files(n=2))
    entries = [f"__env__ {repo.url}"]
    assert Files(scratch, [repo.url]).files("dev")
    assert Pillars(scratch, entries).trees("dev")
    assert Pillars(scratch, entries).trees(commit)
    repo.path.rename(scratch / "away")

    files = Files(scratch, [repo.url], update=False, **signed)
    assert (files.envs(), files.files("dev"), files.read("data.sls")) == (["base"], [], b"n: 1\n")
    pillars = Pillars(scratch, entries, **signed)
    assert pillars.compile() == {"n": 1}
    assert pillars.trees("dev") == pillars.trees(commit) == []
    assert "is not signed" in pillars.compile("dev")["_errors"][0]

    (scratch / "away").rename(repo.path)
    (strict,) = pillars.open().remotes
    assert strict.native.revision()
    without_signers = Pillars(scratch, entries)
    without_signers.update()
    assert without_signers.trees("dev")
    assert strict.native.revision() is strict.native.commit("dev", ["branch"], False) is None


def test_stocks_cache_is_verified_when_it_is_imported(scratch, repo, key, signed):
    key.commit(repo, {"a": "1"})
    repo.git("switch", "--quiet", "--create", "dev")
    repo.commit({"a": "2"})
    key.tag(repo, "v1")
    assert "dev" in Files(scratch, [repo.url], hotpath=False).envs()
    shutil.rmtree(repo.path)
    assert Files(scratch, [repo.url], update=False, **signed).envs() == ["base", "v1"]


def test_a_change_of_the_keys_applies_at_the_next_update(scratch, repo, keys, allowed, signed):
    first = keys["ssh"].commit(repo, {"a": "1"})
    files = Files(scratch, [repo.url], **signed)
    keys["other_ssh"].commit(repo, {"a": "2"})
    files.update()
    allowed.write_bytes(keys["ssh"].allowed() + keys["other_ssh"].allowed())
    files.update()
    assert (files.read("a"), files.read("a", first)) == (b"2", b"1")

    shutil.rmtree(repo.path)
    allowed.write_bytes(keys["other_ssh"].allowed())
    files.update()
    assert (files.read("a"), files.read("a", first)) == (b"2", None)
    allowed.write_bytes(keys["ssh"].allowed())
    files.update()
    assert (files.read("a"), files.files()) == (None, [])


def test_each_object_is_verified_once(scratch, repo, key, signed, calls):
    old = key.commit(repo, {"a": "1"})
    key.commit(repo, {"a": "2"})
    branches = "".join(f"create refs/heads/b{number} HEAD\n" for number in range(300))
    plumb(repo, "update-ref", "--stdin", stdin=branches.encode())
    files = Files(scratch, [repo.url], **signed)
    files.update()
    assert calls() == 1
    key.commit(repo, {"a": "3"})
    files.update()
    assert calls() == 2
    assert files.read("a", old) == files.read("a", old) == b"1"
    assert calls() == 3


def test_a_held_commit_outlasts_a_force_push_and_pruning(scratch, repo, key, allowed, signed):
    repo.commit({"a": "1"})
    key.tag(repo, "v1")
    files = Files(scratch, [repo.url], **signed)
    for number in range(4):
        repo.git("switch", "--quiet", "--orphan", f"b{number}")
        repo.commit({"a": os.urandom(300_000)})
        repo.git("tag", "--force", "v1")
        files.update()
    with allowed.open("a") as file:
        file.write("# Verify again\n")
    files.update()
    assert files.read("a", "v1") == b"1"


def test_a_submodule_is_pinned_by_the_signed_commit(scratch, repo, key, signed):
    module = Repository(scratch / "module", {"m": "1"})
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", module.url, "lib")
    key.commit(repo, {})
    commit = module.commit({"m": "2"})
    files = Files(scratch, [repo.url], hotpath_git_submodules=True, **signed)
    assert (files.read("lib/m"), files.read("m", commit)) == (b"1", None)


def test_with_submodules_a_refusal_lasts_until_its_commit_is_served(
    scratch, repo, keys, allowed, signed
):
    def alerts_after(listed):
        allowed.write_bytes(listed)
        files.update()
        return take_alerts(files)

    keys["ssh"].commit(repo, {"a": "1"})
    opts = {"sock_dir": str(scratch / "s"), "hotpath_git_submodules": True}
    files = Files(scratch, [repo.url], **opts, **signed)
    alerts.spool(files.opts).mkdir(parents=True)
    module = Repository(scratch / "module")
    add_submodule(repo, "lib", module.url, module.commit({"m": "1"}))
    keys["other_ssh"].commit(repo, {"a": "2"})
    one, both = keys["ssh"].allowed(), keys["ssh"].allowed() + keys["other_ssh"].allowed()
    assert alerts_after(one) == ["git/signature/refused"]

    away = repo.path.rename(scratch / "away")
    for listed, reason in ((one + b"# An edit\n", "not listed"), (both, "awaits a fetch")):
        assert alerts_after(listed) == []
        assert reason in refused(files)["refs/heads/master"]
        assert files.read("a") == b"1"
    away.rename(repo.path)
    assert alerts_after(both) == ["git/signature/recovered"]
    assert (files.read("a"), files.read("lib/m"), refused(files)) == (b"2", b"1", {})


@pytest.mark.parametrize("problem", ["missing", "no keys", "no program"])
def test_nothing_moves_while_nothing_can_be_verified(
    scratch, repo, key, allowed, signed, monkeypatch, problem
):
    key.commit(repo, {"a": "1"})
    files = Files(scratch, [repo.url], hotpath_git_transport="builtin", **signed)
    key.commit(repo, {"a": "2"})
    with monkeypatch.context() as patch:
        if problem == "missing":
            allowed.unlink()
        elif problem == "no keys":
            allowed.write_text("ann@example.org\n")
        else:
            patch.setenv("PATH", str(scratch))
        files.update()
    assert files.read("a") == b"1"
    cause = "ssh-keygen" if problem == "no program" else str(allowed)
    assert cause in health.remotes(files.opts)[0].last_error
    allowed.write_bytes(key.allowed())
    files.update()
    assert files.read("a") == b"2"


@pytest.mark.parametrize("value", [True, 0, {"path": "/a"}, ["/a", 1], [None], "signers", "/a\0"])
def test_a_malformed_setting_serves_nothing(scratch, repo, key, value):
    key.commit(repo, {"a": "1"})
    assert Files(scratch, [repo.url]).read("a")
    own = {"hotpath_git_remotes": {repo.url: {"signers": value}}}
    for setting in ({"hotpath_git_signers": value}, own):
        files = Files(scratch, [repo.url], **setting)
        assert files.read("a") is None
        assert "must be an absolute path" in health.remotes(files.opts)[0].last_error


def test_entries_of_one_branch_may_have_different_signers(scratch, repo, key, signed):
    key.commit(repo, pillar_files(n=1))
    entries = [remote(f"master {repo.url}", name=name, env=name) for name in ("free", "strict")]
    own = {"free": {"signers": False}, "strict": {"signers": ""}}
    pillars = Pillars(scratch, entries, hotpath_git_remotes=own, **signed)
    pillars.update()
    repo.commit(pillar_files(n=2))
    pillars.update()
    assert pillars.trees() == [("free", pillar_files(n=2)), ("strict", pillar_files(n=1))]


def test_a_minion_cannot_name_its_way_around_the_signers(scratch, repo, signed):
    repo.commit(pillar_files(n=1))
    own = {"free": {"signers": False}}
    opts = {"ext_pillar": [], "on_demand_ext_pillar": ["git"], "hotpath_git_remotes": own}
    pillars = Pillars(scratch, [], **opts, **signed)
    pillar = pillars.compile(ext={"git": [remote(f"master {repo.url}", name="free")]})
    assert list(pillar) == ["_errors"]


def test_an_unsigned_winrepo_checkout_is_emptied(scratch, repo, key, signed):
    def update(**opts):
        declared = declared_options(salt.runners.winrepo)
        winrepo = salt.utils.gitfs.WinRepo(
            master_opts(scratch, **opts), [repo.url], cache_root=str(scratch / "win"), **declared
        )
        winrepo.fetch_remotes()
        winrepo.checkout()
        return files_under(scratch / "win" / "repo" / "_")

    repo.commit({"app/init.sls": "1"})
    assert update()
    (scratch / "win/repo/_/app/setup.exe").write_text("ours")
    assert update(**signed) == {"app/setup.exe": "ours"}
    key.commit(repo, {"app/init.sls": "2"})
    assert update(**signed) == {"app/setup.exe": "ours", "app/init.sls": "2"}
    repo.commit({"app/init.sls": "3"})
    assert update(**signed)["app/init.sls"] == "2"


@pytest.mark.parametrize(
    ("opts", "cause"),
    [
        ({"hotpath": False}, "git_provider is off"),
        ({"gitfs_provider": "pygit2", "git_pillar_provider": "pygit2"}, "_provider is pygit2"),
    ],
)
def test_stock_serves_only_the_remotes_without_signers(scratch, repo, key, allowed, opts, cause):
    key.commit(repo, pillar_files(signed=1))
    repo.git("branch", "dev")
    free = Repository(scratch / "free", {**pillar_files(free=1), "free": "1"})
    assert "dev" in Files(scratch, [repo.url, free.url], **opts).envs()
    opts = {**opts, "hotpath_git_remotes": {repo.url: {"signers": str(allowed)}}}
    files = Files(scratch, [repo.url, free.url], update=False, **opts)
    assert (files.envs(), files.read("data.sls")) == (["base"], b"free: 1\n")
    pillars = Pillars(scratch, [f"master {repo.url}", f"master {free.url}"], **opts)
    pillars.update()
    pillar = pillars.compile()
    assert sorted(pillar) == ["_errors", "free"]
    assert cause in pillar["_errors"][0]
    (finding,) = signature_checks.providers(
        files.opts, {"parts": {"git_provider": {"state": "on"}}}
    )
    assert cause in finding.message


def test_a_subclass_of_stock_gets_no_remote_with_signers(scratch, repo, key, signed, caplog):
    class Custom(salt.utils.gitfs.GitFS):
        pass

    key.commit(repo, {"a": "1"})
    Custom.instance_map.clear()
    declared = declared_options(salt.fileserver.gitfs)
    assert Custom(master_opts(scratch, **signed), [repo.url], **declared).remotes == []
    assert "its caller needs Salt's own classes" in caplog.text


def test_the_check_before_a_roll_back_warns(scratch, repo, key, signed):
    key.commit(repo, {"a": "1"})
    (scratch / "master").write_text(json.dumps(signed))
    files = Files(scratch, [repo.url], conf_file=str(scratch / "master"), **signed)
    (finding,) = (one for one in rollback.findings(files.opts, {}) if "gitfs" in one.message)
    assert "ignores signers" in finding.message
