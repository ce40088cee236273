"""Programs that use ``salt.utils.gitfs`` themselves get the same answers as from stock."""

import pytest
import salt.fileserver.gitfs
import salt.pillar.git_pillar
import salt.runners.winrepo
import salt.utils.gitfs
from salt.exceptions import FileserverConfigError, GitLockError

from saltext.hotpath._core import compat
from tests.support.git import Repository, declared_options
from tests.support.git_provider import Files, Pillars, files_under, link, master_opts, remote


@pytest.fixture
def repo(scratch):
    repo = Repository(scratch / "repo", {"salt/a/b": "b", "other": "o"})
    link(repo, {"salt/c": "a/b"})
    repo.git("branch", "dev")
    return repo


def gitfs(folder, entry, provider="hotpath"):
    salt.utils.gitfs.GitFS.instance_map.clear()
    return salt.utils.gitfs.GitFS(
        master_opts(folder, gitfs_provider=provider),
        [entry],
        **declared_options(salt.fileserver.gitfs),
    )


def test_a_gitfs_remote_answers_as_stocks_does(scratch, repo):
    def observe(provider):
        entry = remote(repo.url, root="salt", mountpoint="m", saltenv=[{"qa": [{"ref": "dev"}]}])
        (gitfs_remote,) = gitfs(scratch / provider, entry, provider).remotes
        assert gitfs_remote.fetch()
        blob, *found = gitfs_remote.find_file("salt/a/b", "qa")
        gitfs_remote.write_file(blob, str(scratch / "written"))
        files, links = gitfs_remote.file_list("base")
        return [
            (
                gitfs_remote.id,
                gitfs_remote.url,
                gitfs_remote.base,
                gitfs_remote.ssl_verify,
                gitfs_remote.refspecs,
                gitfs_remote.root(),
                gitfs_remote.mountpoint("qa"),
            ),
            (
                gitfs_remote.ref("base"),
                gitfs_remote.ref("qa"),
                gitfs_remote.env_is_exposed("qa"),
                gitfs_remote.envs(),
            ),
            (
                files,
                list(links),
                gitfs_remote.dir_list("qa"),
                gitfs_remote.find_file("none", "base"),
            ),
            (found, (scratch / "written").read_text()),
        ]

    assert observe("hotpath") == observe("pygit2")


def test_a_pillar_remote_is_checked_out_by_itself(scratch, repo):
    def observe(provider):
        entries = [remote(f"dev {repo.url}", root="salt", mountpoint="m"), f"none {repo.url}"]
        pillar = Pillars(scratch / provider, entries, git_pillar_provider=provider).open()
        dev, missing = pillar.remotes
        return dev.get_checkout_target(), files_under(dev.checkout()), pillar.do_checkout(missing)

    assert observe("hotpath") == observe("pygit2") == ("dev", {"a/b": "b", "c": "b"}, None)


def test_a_winrepo_remote_is_checked_out_by_itself(scratch, repo):
    winrepo = salt.utils.gitfs.WinRepo(
        master_opts(scratch), [repo.url], cache_root=str(scratch / "w")
    )
    assert winrepo.remotes[0].checkout() == f"{scratch}/w/repo/_"
    assert (scratch / "w/repo/_/other").read_text() == "o"


def test_a_remotes_own_locks_stop_its_updates(scratch, repo):
    (gitfs_remote,) = gitfs(scratch, repo.url).remotes
    assert gitfs_remote.lock()[0]
    assert gitfs_remote.fetch() is False
    with pytest.raises(GitLockError), gitfs_remote.gen_lock():
        pass
    assert gitfs_remote.clear_lock()[0]
    with gitfs_remote.gen_lock():
        assert gitfs_remote.clear_lock() == ([], [])
    assert gitfs_remote.fetch() is True


ROLES = {
    "gitfs": (salt.utils.gitfs.GitFS, salt.fileserver.gitfs),
    "git_pillar": (salt.utils.gitfs.GitPillar, salt.pillar.git_pillar),
    "winrepo": (salt.utils.gitfs.WinRepo, salt.runners.winrepo),
}


#: From Salt 3008.7 on, stock's constructors ignore the options that their caller declares. Only
#: ``init_remotes`` still takes them.
OPTIONS_ARE_FIXED = bool(compat.fixed_git_options("gitfs"))


def construct(folder, role, provider, entries, added=(), removed=(), init_later=False, **opts):
    """Call a role's constructor with its usual option names, plus `added` and minus `removed`."""
    role_class, module = ROLES[role]
    names = ["per_remote_overrides", "per_remote_only"] + ["global_only"] * (role != "gitfs")
    usual = declared_options(module) or compat.fixed_git_options(role)
    declared = {
        field: tuple(name for name in usual[field] if name not in removed)
        + dict(added).get(field, ())
        for field in names
    }
    salt.utils.gitfs.GitFS.instance_map.clear()
    opts = master_opts(folder / provider, **{f"{role}_provider": provider}, **opts)
    if not init_later:
        return role_class(opts, entries, **declared)
    instance = role_class(opts, [], init_remotes=False)
    instance.init_remotes(entries, **declared)
    return instance


@pytest.mark.parametrize("init_later", [False, True])
@pytest.mark.parametrize("role", ROLES)
def test_a_callers_own_options_are_attributes(scratch, repo, role, init_later):
    def observe(provider):
        own = {"stack": "stack.cfg", "tier": 2, "tree": [{"a": 1}], "my_ssl_verify": 0}
        entries = [remote(repo.url, name="a", **own), remote(repo.url, name="b", user="")]
        added = {
            "per_remote_only": ("stack", "tree", "my_ssl_verify"),
            "per_remote_overrides": ("tier",),
            "global_only": ("site",),
        }
        shared = {f"{role}_tier": 1, f"{role}_site": "here"}
        must_init_later = init_later or (OPTIONS_ARE_FIXED and provider == "pygit2")
        instance = construct(
            scratch, role, provider, entries, added, init_later=must_init_later, **shared
        )
        assert instance.provider == provider
        names = (*own, "site", "password", "insecure_auth")
        return [
            {name: getattr(built, name, "unset") for name in names} for built in instance.remotes
        ]

    first, second = ours = observe("hotpath")
    assert ours == observe("pygit2")
    assert (first["stack"], first["tier"], second["stack"]) == ("stack.cfg", "2", "unset")


@pytest.mark.parametrize("provider", ["hotpath", "pygit2"])
@pytest.mark.parametrize(
    ("own", "added", "removed"),
    [
        ({"root": "salt"}, {}, ["root"]),
        ({"site": "there"}, {"global_only": ("site",)}, []),
        ({}, {"per_remote_overrides": ("has_no_default",)}, []),
    ],
)
def test_options_that_a_caller_rules_out_are_refused(scratch, repo, provider, own, added, removed):
    entries = [remote(repo.url, **own)]
    with pytest.raises(FileserverConfigError):
        construct(
            scratch,
            "git_pillar",
            provider,
            entries,
            added,
            removed,
            OPTIONS_ARE_FIXED,
            git_pillar_site="here",
        )


@pytest.mark.parametrize("provider", ["hotpath", "pygit2"])
def test_an_option_that_a_caller_leaves_out_has_no_global_value(scratch, repo, provider):
    instance = construct(
        scratch, "git_pillar", provider, [repo.url], removed=["root"], git_pillar_root="salt"
    )
    assert instance.remotes[0].root() == ("salt" if OPTIONS_ARE_FIXED else "")


def test_an_option_with_the_name_of_an_attribute_of_ours_is_left_to_stock(scratch, repo):
    entries, added = [remote(repo.url, options="x")], {"per_remote_only": ("options",)}
    if OPTIONS_ARE_FIXED:
        with pytest.raises(FileserverConfigError):
            construct(scratch, "git_pillar", "hotpath", entries, added)
    else:
        assert construct(scratch, "git_pillar", "hotpath", entries, added).remotes[0].options == "x"


def test_a_cache_root_keeps_a_caller_out_of_the_masters_cache(scratch, repo):
    master, other = Files(scratch, [repo.url]), Repository(scratch / "other", {"a": "1"})
    own = salt.utils.gitfs.GitFS(master.opts, [other.url], cache_root=str(scratch / "own"))
    own.update()
    assert own.find_file("a")["path"].startswith(f"{scratch}/own/")
    assert own.clear_cache() == []
    assert master.read("other") == b"o"
