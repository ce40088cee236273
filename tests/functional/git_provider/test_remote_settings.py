"""``hotpath_git_remotes``, as people type it."""

import pytest
import yaml

from saltext.hotpath._git import health, scope
from saltext.hotpath._git.options import Options
from saltext.hotpath._git.remote_settings import Unclear
from saltext.hotpath._monitoring import doctor
from tests.support.daemons import Master
from tests.support.git_provider import master_opts, remote

pytestmark = pytest.mark.oldest_and_newest

URL = "https://me:hunter2@git.invalid/org/a.git"
PLAIN = "https://git.invalid/org/a.git"
ENTRY = remote(f"main {URL}", name=2024)


def settings(scratch, text, entry=ENTRY, on_demand=None):
    sources = [{"git": [ENTRY]}, *filter(None, [on_demand])]
    opts = master_opts(scratch, ext_pillar=sources, hotpath_git_remotes=yaml.safe_load(text))
    with scope.setting(scope.pillar_compile, scope.PillarCompile(on_demand)):
        return Options("git_pillar", opts, entry).own_settings()


@pytest.mark.parametrize(
    "text",
    [
        f"'{URL}': {{transport: git}}",
        f"{PLAIN}: [transport: Git]",
        f"- main {PLAIN}:\n  - transport: git",
        "https://GIT.invalid:443/org/a/: {transport: git}",
        "2024: {transport: git}",
        f"2024: {{transport: git}}\n{PLAIN}: {{transport: builtin}}",
        f"main {PLAIN}: {{transport: git}}\n{PLAIN}: {{transport: builtin}}",
    ],
)
def test_an_entry_names_its_remote(scratch, text):
    assert settings(scratch, text) == {"transport": "git"}


@pytest.mark.parametrize(
    "key", [f"dev {PLAIN}", "https://git.invalid:8443/org/a.git", "https://git.invalid/org/ab", "a"]
)
def test_an_entry_names_no_other_remote(scratch, key):
    assert settings(scratch, f"{key}: {{transport: git}}") == {}


def test_entries_for_the_name_and_the_url_add_up(scratch):
    found = settings(scratch, f"2024: {{transport: git}}\n{PLAIN}: {{signers: [/k]}}")
    assert found == {"transport": "git", "signers": ["/k"]}


@pytest.mark.parametrize(
    "text",
    [
        "2024: {signer: /k}",
        "2024: {allowed_signers: /k}",
        "2024: /k",
        "2024: signers /k",
        "2024:\nsigners: /k",
        "2024 signers /k",
        f"2024: {{signers: []}}\n{PLAIN}: {{singers: /k}}",
    ],
)
def test_a_mistake_does_not_drop_signers(scratch, text):
    assert isinstance(settings(scratch, text)["signers"], Unclear)


@pytest.mark.parametrize("key", [PLAIN, f"main {PLAIN}", "2024"])
@pytest.mark.parametrize(
    "url",
    [
        "https://git.invalid/org/a/",
        "https://you@GIT.invalid./org//./A.git/?x",
        "http://git.invalid/org/%61.git",
        "git@git.invalid:org/a",
        "ssh://git@git.invalid:22/org/b/../a/.git",
    ],
)
def test_on_demand_pillar_cannot_spell_its_way_around_signers(scratch, key, url):
    entry = remote(f"dev {url}", name="open")
    text = f"{key}: {{signers: /k}}\nopen: {{signers: []}}"
    assert settings(scratch, text, entry, {"git": [entry]}) == {"signers": "/k"}


@pytest.mark.parametrize(
    ("entries", "severity", "phrase"),
    [
        ({URL: {"transprot": "git"}}, "warning", "unknown key 'transprot'"),
        ({URL: {"transport": "cli"}}, "warning", "auto, builtin, git"),
        ({URL: "git"}, "warning", "not a mapping"),
        ([URL], "warning", "not a mapping"),
        ({f"{URL}x": {"transport": "git"}}, "warning", "no configured remote"),
        ({f"{URL}x": {"signers": "/k"}}, "serious", "no configured remote"),
    ],
)
def test_the_doctor_names_a_mistake_without_secrets(scratch, entries, severity, phrase):
    master = Master(scratch, ext_pillar=[{"git": [ENTRY]}], hotpath_git_remotes=entries)
    findings = doctor.examine(master.opts, {})["findings"]
    (finding,) = (finding for finding in findings if finding["check"] == "bad_setting")
    assert finding["severity"] == severity
    assert phrase in finding["message"]
    assert "hunter2" not in str(findings)


def test_a_daemon_of_the_last_release_fetched_with_builtin(scratch):
    opts = master_opts(scratch, ext_pillar=[{"git": [ENTRY]}], hotpath_git_transport="git")
    (stored,) = health.configured(opts)
    assert stored.pop("transport") == "git"
    del stored["stock_locks"]
    assert health.describe(opts, [stored])[0].transport == "builtin"
