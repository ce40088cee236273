"""What the parts do on a Salt whose code differs from that of every reviewed release."""

import json

import pytest

from saltext.hotpath import config
from saltext.hotpath._hooks._seams import SEAMS
from tests.support.daemons import Master
from tests.support.edited_salt import EditedSalt
from tests.support.requests import run_script

GITFS, PAYLOAD = "salt.utils.gitfs", "salt.payload"
REMOTE = {"fileserver_backend": ["gitfs"], "gitfs_remotes": ["file:///nowhere"]}
NO_PYGIT2 = "import sys; sys.modules['pygit2'] = None"
NO_PROVIDER = f"{NO_PYGIT2}; import os; os.environ['PATH'] = '/nowhere'"

#: Starts as a Salt program does, uses two parts, and tells what served.
PROGRAM = """
    import json, logging, sys
    import salt.config, salt.loader
    import saltext.hotpath
    from saltext.hotpath._core import parts

    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("saltext.hotpath").addHandler(handler)

    opts = salt.config.master_config(sys.argv[1])
    salt.loader.utils(opts)
    parts.announce(opts)
    exec(sys.argv[2])
    import salt.payload, salt.utils.gitfs
    try:
        files = type(salt.utils.gitfs.GitFS(opts, [], init_remotes=False)).__module__
    except salt.exceptions.FileserverConfigError:
        files = "no provider"
    loaded = [name for name in sys.modules if "hotpath._review" in name]

    from saltext.hotpath._monitoring import doctor
    from saltext.hotpath._monitoring import report
    print(json.dumps({
        "is_our_gitfs": files.startswith("saltext"),
        "is_our_codec": "saltext" in salt.payload.loads.__globals__["__name__"],
        "loaded": loaded,
        "parts": report.status(opts)["parts"],
        "findings": {it["check"]: it for it in doctor.examine(opts, {})["findings"]},
        "warnings": warnings,
    }))
"""


@pytest.fixture
def edited(scratch):
    return EditedSalt(scratch / "salt")


@pytest.fixture
def run(scratch, edited, monkeypatch):
    def run(later="", **settings):
        master = Master(scratch / "master", **{"hotpath": True, **settings})
        monkeypatch.setenv("PYTHONPATH", edited.env["PYTHONPATH"])
        return run_script(PROGRAM, master.conf / "master", later)

    return run


def stood_down(seen):
    return [part for part, it in seen["parts"].items() if it["state"] == "stood down"]


def assert_runs_with_a_warning(seen, *names):
    assert (stood_down(seen), seen["is_our_gitfs"], seen["is_our_codec"]) == ([], True, True)
    (warning,) = seen["warnings"]
    for name in names:
        assert name in warning
        assert name in seen["findings"]["unreviewed_salt"]["message"]


def test_a_reviewed_release_is_not_parsed(run):
    seen = run()
    assert (seen["warnings"], stood_down(seen)) == ([], [])
    assert "unreviewed" not in json.dumps([seen["parts"], seen["findings"]])
    assert sorted(seen["loaded"]) == ["saltext.hotpath._review", "saltext.hotpath._review.verdict"]


def test_comments_docstrings_and_other_functions_do_not_count(run, edited):
    edited.insert(GITFS, "GitFS.find_file", "# A comment")
    edited.insert(PAYLOAD, "loads", '"""A docstring."""')
    edited.insert(PAYLOAD, "format_payload")
    seen = run()
    assert (seen["warnings"], seen["is_our_gitfs"], seen["is_our_codec"]) == ([], True, True)
    assert "unreviewed_salt" not in seen["findings"]


def test_off_means_no_review(run, edited):
    edited.insert(GITFS, "GitFS.find_file")
    edited.at_start("import salt.utils.reactor as it; it.ReactWrap.__init__ = lambda self: None")
    seen = run(hotpath=False)
    assert (seen["warnings"], seen["loaded"], tuple(seen["parts"])) == ([], [], config.PARTS)
    assert "unreviewed_salt" not in seen["findings"]


def edit_in_place(edited):
    edited.insert(GITFS, "GitFS.find_file")
    edited.insert(PAYLOAD, "loads")


def replace_at_run_time(edited):
    edited.at_start(
        "import functools, salt.payload as payload, salt.utils.gitfs as gitfs\n"
        "def checked(stock): return functools.wraps(stock)(lambda *a, **k: stock(*a, **k))\n"
        "gitfs.GitFS.find_file = checked(gitfs.GitFS.find_file)\n"
        "payload.loads = checked(payload.loads)"
    )


@pytest.mark.parametrize("change", [edit_in_place, replace_at_run_time])
def test_a_changed_check_makes_its_part_stand_down(run, edited, change):
    change(edited)
    seen = run(**REMOTE)
    assert stood_down(seen) == ["git_provider", "codec"]
    assert (seen["is_our_gitfs"], seen["is_our_codec"]) == (False, False)
    assert len(seen["warnings"]) == 2
    for part, name in (("git_provider", f"{GITFS}.GitFS.find_file"), ("codec", f"{PAYLOAD}.loads")):
        assert seen["parts"][part]["unreviewed"] == [name]
        assert name in seen["parts"][part]["reason"]
        assert name in str(seen["warnings"])
        assert name in seen["findings"]["unreviewed_salt"]["message"]


def test_the_setting_turns_a_stand_down_into_the_warning(run, edited):
    edit_in_place(edited)
    assert_runs_with_a_warning(run(hotpath_run_unreviewed=True), "GitFS.find_file", "payload.loads")


def test_other_changes_give_one_warning_for_all_parts(run, edited):
    edited.insert(GITFS, "GitProvider._lock")
    edited.insert(GITFS, "GitFS", "def verify(self): pass")
    edited.insert("salt.crypt", "Crypticle.decrypt")
    edited.insert(PAYLOAD, "dumps")
    names = ("GitProvider._lock", "GitFS.verify", "Crypticle.decrypt", "payload.dumps")
    assert_runs_with_a_warning(run(), *names)


def test_a_function_that_is_replaced_once_a_part_has_served_gives_the_warning(run):
    seen = run(later="import salt.utils.gitfs as it; it.GitFS.find_file = lambda *_: None")
    assert_runs_with_a_warning(seen, "GitFS.find_file")


@pytest.mark.parametrize(
    ("hiding", "remote"),
    [
        (NO_PROVIDER, "file:///nowhere"),
        # GitPython takes no credentials.
        (NO_PYGIT2, {"https://127.0.0.1:1/a": [{"user": "a"}, {"password": "b"}]}),
    ],
)
def test_the_provider_runs_where_salt_would_have_none(run, edited, hiding, remote):
    edited.insert(GITFS, "GitFS.find_file")
    edited.at_start(hiding)
    seen = run(**{**REMOTE, "gitfs_remotes": [remote], "gitfs_provider": "hotpath"})
    assert_runs_with_a_warning(seen, "GitFS.find_file")


def test_a_provider_that_is_only_named_stands_down_too(run, edited):
    edited.insert(GITFS, "GitFS.find_file")
    seen = run(**REMOTE, hotpath=False, gitfs_provider="hotpath")
    assert (stood_down(seen), seen["is_our_gitfs"]) == (["git_provider"], False)


def test_a_module_without_its_source_is_unreviewed(run, edited):
    edited.drop_source(PAYLOAD)
    seen = run()
    assert (stood_down(seen), seen["is_our_codec"]) == (["codec"], False)
    assert "salt.payload (it has no .py file)" in seen["parts"]["codec"]["reason"]


def test_a_monitoring_seam_is_reported_like_a_part(run, edited):
    edited.at_start("import salt.utils.reactor as it; it.ReactWrap.__init__ = lambda self: None")
    seen = run()
    assert stood_down(seen) == ["monitoring"]
    (warning,) = seen["warnings"]
    for text in (warning, seen["findings"]["part_stood_down"]["message"]):
        assert "monitoring" in text
        assert "ReactWrap.__init__ takes (self)" in text


def test_the_seams_declare_each_function_that_the_hooks_change():
    script = """
        import importlib, json, sys

        def snapshot(module):
            found = dict(vars(module))
            for name, kind in vars(module).items():
                if isinstance(kind, type):
                    found.update((f"{name}.{key}", it) for key, it in vars(kind).items())
            return found

        def home(module, name):
            owner = getattr(module, name.partition(".")[0])
            return f"{owner.__module__}:{name}"

        modules = [importlib.import_module(name) for name in sys.argv[1:]]
        before = list(map(snapshot, modules))
        import saltext.hotpath
        print(json.dumps([
            [module.__name__, name, home(module, name)]
            for module, old in zip(modules, before)
            for name, value in snapshot(module).items()
            if value is not old.get(name) and callable(getattr(value, "__func__", value))
        ]))
    """
    changed = run_script(script, *sorted({seam.salt_module for seam in SEAMS}))
    declared = {f"{seam.salt_module}:{name}" for seam in SEAMS for name in seam.wraps.split()}
    for seam in SEAMS:
        for module, names in seam.replaces.items():
            declared.update(f"{module}:{name}" for name in names.split())
    assert len(changed) > 30
    undeclared = {
        home
        for module, name, home in changed
        if declared.isdisjoint({home, f"{module}:{name}"})
        and f"{home.rpartition('.')[0]}.*" not in declared
    }
    assert undeclared == set()
