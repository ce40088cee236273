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
CHANGE_REACTOR = "from salt.utils.reactor import ReactWrap; ReactWrap.__init__ = lambda self: None"

#: Starts as a Salt program does, uses two parts, and prints whose code served them.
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
    parts.check_at_startup(opts)
    exec(sys.argv[2])
    import salt.payload, salt.utils.gitfs
    try:
        files = type(salt.utils.gitfs.GitFS(opts, [], init_remotes=False)).__module__
    except salt.exceptions.FileserverConfigError:
        files = "no provider"
    loaded = [name for name in sys.modules if name.startswith("saltext") and "._review" in name]

    from saltext.hotpath._monitoring import doctor, report
    print(json.dumps({
        "is_our_gitfs": files.startswith("saltext"),
        "is_our_codec": "saltext" in salt.payload.loads.__globals__["__name__"],
        "loaded": loaded,
        "parts": report.status(opts)["parts"],
        "findings": {item["check"]: item for item in doctor.examine(opts, {})["findings"]},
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


def stood_down(result):
    return [part for part, state in result["parts"].items() if state["state"] == "stood down"]


def assert_runs_with_a_warning(result, *names):
    assert (stood_down(result), result["is_our_gitfs"], result["is_our_codec"]) == ([], True, True)
    (warning,) = result["warnings"]
    for name in names:
        assert name in warning
        assert name in result["findings"]["unreviewed_salt"]["message"]


def test_a_reviewed_release_is_not_parsed(run):
    result = run()
    assert (result["warnings"], stood_down(result)) == ([], [])
    assert "unreviewed" not in json.dumps([result["parts"], result["findings"]])
    assert sorted(result["loaded"]) == [
        "saltext.hotpath._hooks._review_policy",
        "saltext.hotpath._review",
    ]


def test_comments_docstrings_and_other_functions_do_not_count(run, edited):
    edited.insert(GITFS, "GitFS.find_file", "# A comment")
    edited.insert(PAYLOAD, "loads", '"""A docstring."""')
    edited.insert(PAYLOAD, "format_payload")
    result = run()
    assert (result["warnings"], result["is_our_gitfs"], result["is_our_codec"]) == ([], True, True)
    assert "unreviewed_salt" not in result["findings"]


def test_off_means_no_review(run, edited):
    edited.insert(GITFS, "GitFS.find_file")
    edited.at_start(CHANGE_REACTOR)
    result = run(hotpath=False)
    assert (result["warnings"], result["loaded"], tuple(result["parts"])) == ([], [], config.PARTS)
    assert "unreviewed_salt" not in result["findings"]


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
    result = run(**REMOTE)
    assert stood_down(result) == ["git_provider", "codec"]
    assert (result["is_our_gitfs"], result["is_our_codec"]) == (False, False)
    assert len(result["warnings"]) == 2
    for part, name in (("git_provider", f"{GITFS}.GitFS.find_file"), ("codec", f"{PAYLOAD}.loads")):
        assert result["parts"][part]["unreviewed"] == [name]
        assert name in result["parts"][part]["reason"]
        assert name in str(result["warnings"])
        assert name in result["findings"]["unreviewed_salt"]["message"]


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
    result = run(later="import salt.utils.gitfs as gitfs; gitfs.GitFS.find_file = lambda *_: None")
    assert_runs_with_a_warning(result, "GitFS.find_file")


@pytest.mark.parametrize(
    ("hide_providers", "remote"),
    [
        (NO_PROVIDER, "file:///nowhere"),
        # GitPython takes no credentials.
        (NO_PYGIT2, {"https://127.0.0.1:1/a": [{"user": "a"}, {"password": "b"}]}),
    ],
)
def test_the_provider_runs_where_salt_would_have_none(run, edited, hide_providers, remote):
    edited.insert(GITFS, "GitFS.find_file")
    edited.at_start(hide_providers)
    result = run(**{**REMOTE, "gitfs_remotes": [remote], "gitfs_provider": "hotpath"})
    assert_runs_with_a_warning(result, "GitFS.find_file")


def test_a_provider_that_is_only_named_stands_down_too(run, edited):
    edited.insert(GITFS, "GitFS.find_file")
    result = run(**REMOTE, hotpath=False, gitfs_provider="hotpath")
    assert (stood_down(result), result["is_our_gitfs"]) == (["git_provider"], False)


def test_a_module_without_its_source_is_unreviewed(run, edited):
    edited.drop_source(PAYLOAD)
    result = run()
    assert (stood_down(result), result["is_our_codec"]) == (["codec"], False)
    assert "salt.payload (it has no .py file)" in result["parts"]["codec"]["reason"]


def test_a_monitoring_seam_is_reported_like_a_part(run, edited):
    edited.at_start(CHANGE_REACTOR)
    result = run()
    assert stood_down(result) == ["monitoring"]
    (warning,) = result["warnings"]
    for text in (warning, result["findings"]["part_stood_down"]["message"]):
        assert "monitoring" in text
        assert "ReactWrap.__init__ takes (self)" in text


def test_the_seams_declare_each_function_that_the_hooks_change():
    script = """
        import importlib, json, sys

        def snapshot(module):
            found = dict(vars(module))
            for name, kind in vars(module).items():
                if isinstance(kind, type):
                    found.update((f"{name}.{key}", member) for key, member in vars(kind).items())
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
