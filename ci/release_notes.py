"""Prints a release's section of CHANGELOG.md, after checking its tag against Cargo.toml.

The release workflow runs this before it builds anything. To try a tag before pushing it:
python3 -m ci.release_notes v1.2.3
"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path


class ReleaseError(Exception):
    """The project is not ready for this tag. The message says what to change."""


def package_version(manifest: str) -> str:
    """Return the version in the ``[package]`` table of a Cargo.toml."""
    # tomllib needs Python 3.11, and the tests also run on 3.10.
    found = re.search(r'(?m)^\[package\]\n(?:(?!\[).*\n)*?version = "([^"]+)"', manifest)
    if not found:
        raise ReleaseError("Cargo.toml has no version under [package]")
    return found[1]


def changelog_section(changelog: str, version: str) -> str:
    """Return the text under the heading ``## <version>``, which may go on with a date."""
    found = re.search(rf"(?ms)^## {re.escape(version)}(?: [^\n]*)?$(.*?)(?=^## |\Z)", changelog)
    if not found:
        raise ReleaseError(f"CHANGELOG.md has no section '## {version}'")
    if not found[1].strip():
        raise ReleaseError(f"The section '## {version}' of CHANGELOG.md is empty")
    return found[1].strip()


def release_notes(tag: str, project: Path) -> str:
    version = package_version((project / "Cargo.toml").read_text(encoding="utf-8"))
    if tag != f"v{version}":
        raise ReleaseError(f"The tag is {tag}, but Cargo.toml's version needs the tag v{version}")
    return changelog_section((project / "CHANGELOG.md").read_text(encoding="utf-8"), version)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tag", help="the release's tag, such as v1.2.3")
    parser.add_argument("--project", type=Path, default=Path(__file__).parents[1])
    options = parser.parse_args()
    try:
        print(release_notes(options.tag, options.project))
    except (ReleaseError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
