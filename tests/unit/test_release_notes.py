"""``ci/release_notes.py`` prints a release's notes, and refuses a tag that does not fit."""

import subprocess
import sys
from pathlib import Path

import pytest

from ci.release_notes import ReleaseError, package_version

PROJECT = Path(__file__).parents[2]
MANIFEST = """\
[dependencies.early]
version = "9.9.9"

[package]
name = "example"
rust-version = "1.89"
version = "1.2.3"
"""
NOTES = "A summary.\n\n### Upgrading\n\n- Restart the master.\n"


@pytest.fixture
def run(tmp_path):
    """Return a function that runs the script on a project of version 1.2.3."""

    def run(tag, changelog):
        (tmp_path / "Cargo.toml").write_text(MANIFEST)
        if changelog is not None:
            (tmp_path / "CHANGELOG.md").write_text(changelog)
        command = [sys.executable, "-m", "ci.release_notes", tag, "--project", tmp_path]
        return subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize(
    "changelog",
    [
        pytest.param(f"# Changelog\n\n## 1.2.3\n\n{NOTES}", id="the only section"),
        pytest.param(f"## 1.2.3 - 2030-01-02\n{NOTES}", id="with a date"),
        pytest.param(f"## 1.2.30\nNew.\n## 1.2.3\n{NOTES}\n## 1.2.2\nOld.\n", id="between others"),
    ],
)
def test_the_notes_are_the_versions_section(run, changelog):
    done = run("v1.2.3", changelog)
    assert (done.returncode, done.stdout, done.stderr) == (0, NOTES, "")


@pytest.mark.parametrize(
    ("tag", "changelog", "error"),
    [
        ("v1.2.4", "## 1.2.4\nNew.\n## 1.2.3\nOld.\n", "needs the tag v1.2.3"),
        ("1.2.3", "## 1.2.3\nNew.\n", "needs the tag v1.2.3"),
        ("v1.2.3", "## Unreleased\nNew.\n", "no section '## 1.2.3'"),
        ("v1.2.3", "## 1.2.3-rc.1\nNew.\n", "no section '## 1.2.3'"),
        ("v1.2.3", "### 1.2.3\nNew.\n", "no section '## 1.2.3'"),
        ("v1.2.3", "## 1.2.3\n\n## 1.2.2\nOld.\n", "is empty"),
        ("v1.2.3", None, "CHANGELOG.md"),
    ],
)
def test_a_release_that_is_not_ready_is_refused_in_one_line(run, tag, changelog, error):
    done = run(tag, changelog)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert error in line


def test_a_dependencys_version_is_not_taken_for_the_packages():
    with pytest.raises(ReleaseError, match="no version"):
        package_version('[package]\nname = "example"\n\n[dependencies.late]\nversion = "9.9.9"\n')


def test_the_projects_own_version_is_found():
    version = package_version((PROJECT / "Cargo.toml").read_text())
    assert f'name = "hotpath"\nversion = "{version}"\n' in (PROJECT / "Cargo.lock").read_text()
