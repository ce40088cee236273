"""``make audit-salt``: diffs a release of Salt against the reviewed releases.

Only the definitions that our seams declare are compared. The exit status is 1 if the release has
unreviewed code and --accept is not given.
"""

from __future__ import annotations

import argparse
import ast
import difflib
import functools
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ci import salt_releases
from ci.salt_releases import order
from saltext.hotpath import _review
from saltext.hotpath._hooks._seams import SEAMS
from saltext.hotpath._review import Declared, fingerprint

DECLARED = _review.declared(SEAMS)


class Record:
    """The review record, ``reviewed.json``.

    For each fingerprint of a definition, it lists the releases that have it, in ranges such as
    ``3006.0-7``.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        stored = json.loads(path.read_text())
        self.releases = _expand(stored["releases"])
        self.modules: dict[str, Any] = stored["modules"]

    def variants(self) -> list[set[str]]:
        """Return, for each variant of each definition, the releases that have it."""
        return [
            set(_expand(releases))
            for module in self.modules.values()
            for variants in module["definitions"].values()
            for digest, releases in variants.items()
            if digest != fingerprint.ABSENT
        ]

    def has(self, module: str, name: str, digest: str) -> bool:
        return digest in self.modules.get(module, {}).get("definitions", {}).get(name, ())

    def nearest(self, release: str) -> str:
        """Return the last reviewed release before `release`, or else the oldest other one."""
        others = [other for other in self.releases if other != release]
        earlier = [other for other in others if order(other) < order(release)]
        return earlier[-1] if earlier else others[0]

    def add(self, release: Release) -> None:
        def note(table: dict[str, str], key: str) -> None:
            table[key] = _compress([*_expand(table.get(key, "")), release.name])

        self.releases = sorted({*self.releases, release.name}, key=order)
        for names in DECLARED:
            module = self.modules.setdefault(names.module, {"files": {}, "definitions": {}})
            note(module["files"], _review.file_hash(release.source(names.module)))
            for name, digest in release.fingerprints(names).items():
                note(module["definitions"].setdefault(name, {}), digest)

    def save(self) -> None:
        stored = {"format": _review.FORMAT, "releases": _compress(self.releases)}
        text = json.dumps({**stored, "modules": self.modules}, indent=1, sort_keys=True)
        self.path.write_text(f"{text}\n")


class Release:
    """The source of one release of Salt, which is downloaded on first use."""

    def __init__(self, wanted: str, folder: Path) -> None:
        self.name = salt_releases.fetch(wanted, folder)
        self._package = str(folder / self.name / "salt")

    def source(self, module: str) -> bytes:
        path = _review.source_path([self._package], module)
        return Path(path).read_bytes() if path else b""

    def fingerprints(self, names: Declared) -> dict[str, str]:
        return _fingerprints(self.source(names.module), names)

    def lines(self, module: str, name: str) -> list[str]:
        """Return the lines of a definition in normalized form, without comments."""
        statements = _definitions(self.source(module)).get(name, [])
        return [line for statement in statements for line in ast.unparse(statement).splitlines()]


_definitions = functools.lru_cache(2)(fingerprint.definitions)


@functools.cache
def _fingerprints(source: bytes, names: Declared) -> dict[str, str]:
    return fingerprint.select(_definitions(source), names.patterns)


def _expand(ranges: str) -> list[str]:
    """Turn ``"3006.0-2 3007.1"`` into a list of releases."""
    releases = []
    for item in ranges.split():
        first, _, last = item.partition("-")
        series, start = order(first)
        releases += [f"{series}.{minor}" for minor in range(start, int(last or start) + 1)]
    return releases


def _compress(releases: list[str]) -> str:
    """The inverse of `_expand`."""
    numbered = enumerate(sorted(set(map(order, releases))))
    items = []
    # Consecutive releases of a series have the same difference between minor number and index.
    for _, run in itertools.groupby(numbered, lambda pair: (pair[1][0], pair[1][1] - pair[0])):
        (series, first), *rest = (number for _, number in run)
        items.append(f"{series}.{first}-{rest[-1][1]}" if rest else f"{series}.{first}")
    return " ".join(items)


def _unreviewed(release: Release, record: Record) -> Iterator[tuple[Declared, str]]:
    for names in DECLARED:
        for name, digest in sorted(release.fingerprints(names).items()):
            if not record.has(names.module, name, digest):
                yield names, name


def _heading(names: Declared, name: str) -> str:
    def declares(part: str) -> bool:
        patterns = {name, f"{name.partition('.')[0]}.*", "*"}
        own = _review.declared(seam for seam in SEAMS if seam.part == part)
        return any(
            declared.module == names.module and declared.patterns & patterns for declared in own
        )

    parts = " and ".join(filter(declares, sorted({seam.part for seam in SEAMS})))
    effect = "CHECKS INPUT: the part stands down" if names.is_check(name) else "a warning"
    return f"== {names.module}.{name} ({parts}; until it is accepted, {effect})"


def audit(wanted: str, record: Record, folder: Path, *, accept: bool) -> int:
    """Print the diff of each unreviewed definition of one release, and return the exit status."""
    release = Release(wanted, folder)
    unreviewed = list(_unreviewed(release, record))
    if unreviewed:
        nearest = Release(record.nearest(release.name), folder)
        for names, name in unreviewed:
            before, after = (side.lines(names.module, name) for side in (nearest, release))
            diff = difflib.unified_diff(before, after, nearest.name, release.name, lineterm="", n=5)
            print(_heading(names, name), *diff, "", sep="\n")
    print(f"Salt {release.name} has {len(unreviewed)} unreviewed definitions.")
    if accept:
        record.add(release)
        record.save()
        print(f"Recorded it as reviewed in {record.path}.")
    elif unreviewed or release.name not in record.releases:
        print(f"To record it as reviewed: make audit-salt SALT={release.name} ACCEPT=1")
    return int(bool(unreviewed) and not accept)


def audit_reviewed(record: Record, folder: Path, *, accept: bool) -> int:
    """Audit all the reviewed releases again, after a seam has declared other definitions.

    Print each variant of the new definitions, and return the exit status.
    """
    releases = [Release(name, folder) for name in record.releases]
    shown: dict[tuple[str, str], Release] = {}
    count = 0
    for release in releases:
        for names, name in _unreviewed(release, record):
            last = shown.get((names.module, name))
            before = last.lines(names.module, name) if last else []
            after = release.lines(names.module, name)
            labels = (last.name if last else "", release.name)
            if diff := list(difflib.unified_diff(before, after, *labels, lineterm="")):
                print(_heading(names, name), *diff, "", sep="\n")
            shown[names.module, name] = release
            count += 1
        record.add(release)
    print(f"The reviewed releases have {count} variants that are not recorded.")
    if accept:
        record.modules = {}
        for release in releases:
            record.add(release)
        record.save()
    elif count:
        print("To record them as reviewed: make audit-salt SALT=reviewed ACCEPT=1")
    return int(bool(count) and not accept)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("salt", help="a release, a series for its newest release, or 'reviewed'")
    parser.add_argument("--accept", action="store_true", help="record the release as reviewed")
    parser.add_argument("--releases", type=Path, required=True, help="where sources are kept")
    parser.add_argument("--record", type=Path, default=Path(_review.RECORD))
    options = parser.parse_args()
    record = Record(options.record)
    try:
        if options.salt == "reviewed":
            return audit_reviewed(record, options.releases, accept=options.accept)
        return audit(options.salt, record, options.releases, accept=options.accept)
    except salt_releases.FetchError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
