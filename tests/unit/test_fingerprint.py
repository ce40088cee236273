"""What changes a fingerprint and what does not, and that ``reviewed.json`` covers this Salt."""

import json
from pathlib import Path

import pytest
import salt

from saltext.hotpath import _review
from saltext.hotpath._hooks._seams import SEAMS
from saltext.hotpath._review import fingerprint

SOURCE = """
LIMITS = {"items": 10}

class Files(Base):
    def find(self, path, *, depth=1):
        if path.startswith("/"):
            raise ValueError(f"{path!r:>{depth}} is absolute")
        return [it async for it in self.walk(path)]
"""
RECORD = json.loads(Path(_review.RECORD).read_text())["modules"]


def fingerprints(source):
    return fingerprint.of(source.encode(), ["Files.*", "LIMITS"])


def test_every_python_gives_the_same_fingerprints():
    assert fingerprints(SOURCE) == {
        "Files": "8a0f1461d51aaac7",
        "Files.find": "e0e6acbf775d79ab",
        "LIMITS": "c76f41b92b05a98b",
    }


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        if path", "        # A comment\n\n        if path"),
        ("        if path", '        """A docstring."""\n        if path'),
        ("    def find", '    """A docstring."""\n    def find'),
        ('startswith("/")', "startswith(\n u'\\x2f',\n)"),
        ("\n", "\r\n"),
        ("class Files", "@any\ndef unrelated(\n    a,\n): pass\nclass Files"),
        ("class Files", "def unrelated():\n    return '''\nLIMITS = 1\n'''\nclass Files"),
    ],
)
def test_what_changes_no_behaviour_changes_no_fingerprint(old, new):
    assert fingerprints(SOURCE.replace(old, new)) == fingerprints(SOURCE)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ('"/"', '".."', "Files.find"),
        ("depth=1", "depth=True", "Files.find"),
        ("!r", "!s", "Files.find"),
        ("        return", "            return", "Files.find"),
        ("    def find", "    @checked\n    def find", "Files.find"),
        ("    def find", "    async def find", "Files.find"),
        ("    def find", "    def check(self): pass\n    def find", "Files.check"),
        ("(Base)", "(Checking, Base)", "Files"),
        ("walk(path)]", "walk(path)]\nif True:\n    Files.find = other", "Files.find"),
        ("10", "5", "LIMITS"),
        ("class", "LIMITS.update(bytes=1)\nclass", "LIMITS"),
        ("class", "LIMITS['bytes'] = 1\nclass", "LIMITS"),
        ("LIMITS", "OTHER", "LIMITS"),
    ],
)
def test_any_other_edit_changes_only_its_definition(old, new, name):
    changed = fingerprints(SOURCE.replace(old, new)).items() - fingerprints(SOURCE).items()
    assert [key for key, _ in changed] == [name]


@pytest.mark.parametrize("names", _review.declared(SEAMS), ids=lambda names: names.module)
def test_reviewed_json_matches_the_seams_and_this_salt(names):
    """If this fails after a change to the seams, run ``make audit-salt SALT=reviewed``."""
    path = _review.source_path(salt.__path__, names.module)
    source = Path(path).read_bytes() if path else b""
    known = RECORD[names.module]
    assert _review.file_hash(source) in known["files"]
    for name, digest in fingerprint.of(source, names.patterns).items():
        assert digest in known["definitions"][name], name
    never_defined = [
        name for name, digests in known["definitions"].items() if set(digests) == {"absent"}
    ]
    assert never_defined == []
