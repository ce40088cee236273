"""Reads ``hotpath_git_remotes``, and finds the settings that it gives to one remote.

An entry may require signed commits, so a mistake must not turn that off. Where a malformed entry
may have been meant to set ``signers``, the remote gets an `Unclear` value for that key.
"""

from __future__ import annotations

import difflib
import posixpath
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from saltext.hotpath import config
from saltext.hotpath._core import redact
from saltext.hotpath._git import ROLES, configured

KEYS = ("transport", "signers")

_SETTING = config.GIT_REMOTES.key
_DEFAULT_PORTS = {"ssh": "22", "git": "9418", "http": "80", "https": "443"}


class Unclear:
    """The ``signers`` of a remote whose entry is malformed. No commit can satisfy them."""

    def __repr__(self) -> str:
        return f"unclear, since {_SETTING} is malformed"


class Target(NamedTuple):
    """The three things by which an entry can name a remote."""

    name: str | None
    branch: str | None
    url: str


class _Entry(NamedTuple):
    #: A name, a URL, or a branch and a URL. None stands for every remote.
    key: str | None
    settings: dict[str, object]
    errors: list[str]


class _Location(NamedTuple):
    """A URL without what does not change the repository: its login, query and ``.git``."""

    scheme: str
    host: str
    port: str
    path: str


def of(target: Target, opts: config.Opts) -> dict[str, object]:
    """Return a remote's settings. Of two entries that set a key, the more specific one wins."""
    ranked = [(rank, entry) for entry in _entries(opts) if (rank := _rank(entry.key, target))]
    return _merged([entry for _, entry in sorted(ranked, key=lambda pair: pair[0])])


def of_on_demand(url: str, opts: config.Opts) -> dict[str, object]:
    """Return the settings of a remote whose name, branch and spelling a minion has chosen.

    It gets the ``signers`` of any entry that leads to the same repository.
    """
    entries, repository = _entries(opts), _repository(url)
    if not entries:
        return {}
    known = [target for target in _configured(opts) if _repository(target.url) == repository]
    matching = [
        entry
        for entry in entries
        if entry.key is None
        or _repository(_split_branch(entry.key)[1]) == repository
        or any(_rank(entry.key, target) for target in known)
    ]
    settings = _merged(sorted(matching, key=lambda entry: bool(entry.settings.get("signers"))))
    return {key: value for key, value in settings.items() if value}


def faults(opts: config.Opts) -> Iterator[tuple[str, bool]]:
    """Yield an error message for each mistake, and whether it affects ``signers``."""
    fetches = opts.get("__role") == "master" or opts.get("file_client") == "local"
    targets = list(_configured(opts))
    for entry in _entries(opts):
        signers = entry.settings.get("signers")
        for error in entry.errors:
            yield error, _has_unclear_signers(entry)
        if fetches and entry.key and not any(_rank(entry.key, target) for target in targets):
            message = f"{_subject(entry.key)} matches the URL or the name of no configured remote."
            yield message + " Its signers protect none of them." * bool(signers), bool(signers)


def _merged(entries: list[_Entry]) -> dict[str, object]:
    """Combine `entries`. The later one wins, except over ``signers`` that are `Unclear`."""
    settings: dict[str, object] = {}
    for entry in sorted(entries, key=_has_unclear_signers):
        settings.update(entry.settings)
    return settings


def _has_unclear_signers(entry: _Entry) -> bool:
    return isinstance(entry.settings.get("signers"), Unclear)


def _configured(opts: config.Opts) -> Iterator[Target]:
    for role in ROLES:
        for written, options in configured.remotes(role, opts):
            branch, url = configured.split_branch(role, opts, written.strip())
            name = options.get("name")
            yield target_of(role, None if name is None else str(name), branch, url)


def target_of(role: str, name: str | None, branch: str, url: str) -> Target:
    if role == "winrepo" and not name:
        name = url.rstrip("/").rsplit("/", 1)[-1].removesuffix(".git")
    return Target(name, None if role == "gitfs" else branch, url)


def _entries(opts: config.Opts) -> list[_Entry]:
    return [
        _read_entry(key, value) if key is not None else _malformed(None, value, "has an item that")
        for key, value in _pairs(config.GIT_REMOTES.read(opts))
    ]


def _pairs(value: Any) -> Iterator[tuple[str | None, object]]:
    """Flatten a mapping or a list of mappings. Anything else is yielded with None as its key."""
    if isinstance(value, Mapping):
        yield from ((str(key).strip(), item) for key, item in value.items())
    elif isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        for item in value:
            yield from _pairs(item)
    elif value not in (None, ""):
        yield None, value


def _read_entry(key: str, written: object) -> _Entry:
    pairs = list(_pairs(written))
    if any(name is None for name, _ in pairs):
        if difflib.get_close_matches(key.lower(), ["signers"], cutoff=0.8):
            # The key lacks its indentation, so its remote is not known.
            return _malformed(None, "signers", f"has {key!r} in place of a remote, and its value")
        return _malformed(key, written, "has a value that")
    entry = _Entry(key, {}, [])
    for name, value in ((str(name).lower(), value) for name, value in pairs):
        if name == "transport" and value is not None:
            transport, error = config.GIT_TRANSPORT.judge({config.GIT_TRANSPORT.key: value})
            if error:
                form = config.GIT_TRANSPORT.form()
                entry.errors.append(f"{_subject(key)} has a transport that is not {form}.")
            else:
                entry.settings[name] = transport
        elif name == "signers" and value is not None:
            entry.settings.setdefault(name, value)
        elif name not in KEYS:
            entry.errors.append(
                f"{_subject(key)} has the unknown key {redact.remote(name)!r}. "
                f"The keys are {' and '.join(KEYS)}."
            )
            if _may_mean_signers(name) or _mentions_signers(value):
                entry.settings["signers"] = Unclear()
    return entry


def _malformed(key: str | None, value: object, what: str) -> _Entry:
    """Return the entry for a `value` that is no mapping. The error never quotes the value."""
    error = f"{_subject(key)} {what} is not a mapping. Write: <URL or name>: {{transport: git}}."
    # As the whole of a remote's settings, a path can only be meant as its signers.
    if _mentions_signers(value) or (key is not None and "/" in str(value)):
        return _Entry(key, {"signers": Unclear()}, [error])
    return _Entry(key, {}, [error])


def _may_mean_signers(name: str) -> bool:
    return "sign" in name.lower() or bool(difflib.get_close_matches(name.lower(), ["signers"]))


def _mentions_signers(value: object) -> bool:
    return "signer" in str(value).lower()


def _subject(key: str | None) -> str:
    return _SETTING if key is None else f"The entry {redact.remote(key)!r} of {_SETTING}"


def _rank(key: str | None, target: Target) -> int:
    """Return how specifically `key` names `target`, or 0 if it does not."""
    if key is None:
        return 1
    if key == target.name:
        return 6
    branch, url = _split_branch(key)
    if branch not in (None, target.branch) or _locate(url) != _locate(target.url):
        return 0
    return 2 + 2 * (branch is not None) + (url == target.url)


def _split_branch(key: str) -> tuple[str | None, str]:
    branch, url = configured.split_branch("git_pillar", {}, key)
    return None if url == key else branch, url


def _repository(url: str) -> tuple[str, str]:
    """Return what stays equal however a URL is spelt, even over another protocol."""
    location = _locate(url)
    return location.host, location.path.lower().removesuffix(".git")


def _locate(url: str) -> _Location:
    scheme, has_scheme, rest = url.partition("://")
    scheme = "ssh" if "ssh" in scheme.lower() else scheme.lower()
    if has_scheme:
        # A password may have an unescaped slash.
        has_password = re.match(r"[^/@\[]*:(?![0-9]*(/|$))", rest)
        rest = rest.rpartition("@")[2] if has_password else rest
        authority, path = re.sub("[?#].*", "", rest).partition("/")[::2]
    elif match := re.fullmatch(r"((?:[^/:\[]|\[[^/]*\])+):(.*)", url):
        scheme, authority, path = "ssh", match[1], match[2]
    else:
        scheme, authority, path = "file" if url.startswith("/") else "", "", url
    host, port = authority.rpartition("@")[2].lower(), ""
    if match := re.fullmatch("(.*):0*([0-9]*)", host):
        host, port = match[1], match[2]
    path = posixpath.normpath("/" + urllib.parse.unquote(path).lstrip("/"))
    return _Location(
        scheme,
        "" if scheme == "file" else host.rstrip("."),
        port or _DEFAULT_PORTS.get(scheme, ""),
        path.removesuffix(".git").rstrip("/"),
    )
