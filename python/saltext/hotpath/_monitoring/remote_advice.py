"""Chooses the doctor's advice for a failing remote by the cause of its last error.

The cause is told from the error's text. That is all that git, ssh, libgit2 and Salt's providers
have in common, and all that a cache of an earlier release has stored.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple


class _Cause(NamedTuple):
    pattern: str
    fix: str
    #: The kinds of remote that it applies to, as `_kind` names them. Empty for all.
    kinds: tuple[str, ...] = ()


def _http(codes: str) -> str:
    """Match the ways in which libgit2, curl and git state an HTTP status."""
    return rf"(status( code)?|error|http|code|response):? ({codes})\b"


_NO_LOGIN = (
    r"authentication (failed|required|replays)|(requires|rejected) (ssh )?authentication"
    r"|failed to authenticate|could not read (username|password)|invalid (credentials|username)"
)
_NO_REPOSITORY = r"does not appear to be a git repository|could not find repository|not a git repo"

#: The first match wins, so a cause comes before any whose words its errors also contain.
_CAUSES = (
    _Cause(
        "which the builtin transport does not support",
        "Give this remote transport: git in hotpath_git_remotes, and restart.",
    ),
    _Cause(
        "no space left|disk (is )?full|quota exceeded|bytes free in",
        "Free some space, or some inodes, on the filesystem of cachedir.",
    ),
    _Cause("read-only file system", "Make the filesystem of cachedir writable again."),
    _Cause(
        "too many open files",
        "Raise LimitNOFILE in Salt's service unit, and max_open_files on a master; restart.",
    ),
    _Cause(
        "cannot allocate memory|out of memory",
        "Give the host more memory, or fetch less with a depth or with refspecs.",
    ),
    _Cause(
        "git command is not in the path|ssh: (command )?not found|cannot run ssh",
        "Install git, and ssh for an SSH remote, where Salt's daemon finds them.",
    ),
    _Cause(
        "its signers file|its signatures need",
        "Repair the signers file, or install the program that the message names.",
    ),
    _Cause(
        "dubious ownership|not owned by current user|unsafe repository",
        "Make Salt's user the owner of the repository that the message names, or list it under "
        "safe.directory in that user's git config.",
    ),
    _Cause(
        "host key.* (has changed|is revoked)|host identification has changed",
        "Ask the server's owner whether its host key has changed. Only if so, replace the key in "
        "the known_hosts file.",
    ),
    _Cause(
        "host ?key",
        "Verify the server's host key, and add it to the known_hosts file of Salt's user.",
    ),
    _Cause(
        "unable to negotiate|unable to exchange encryption keys",
        "The server offers no SSH algorithm that is allowed here. Update the server, or fetch with "
        "the git command and allow one in the ~/.ssh/config of Salt's user.",
    ),
    _Cause(
        r"unprotected private key|bad permissions|load key|key file|(open|extract) \w+ key",
        "Check that the SSH key's files are intact and its passphrase is right, and that Salt's "
        "user alone has permission to read the private key.",
    ),
    _Cause(
        rf"{_NO_LOGIN}|permission denied(, please| \((publickey|password|keyboard|gssapi))",
        "The server refuses the SSH login. Check the user, the private key and its passphrase, and "
        "that the server lists the public key.",
        ("ssh",),
    ),
    _Cause(
        f"{_http('407')}|proxy (auth|requires)|its proxy|resolve proxy|connect tunnel",
        "Check the proxy's address and its login.",
    ),
    _Cause("insecure_auth", "Use an https URL, or set insecure_auth and restart."),
    _Cause(
        f"{_NO_LOGIN}|{_http('401')}",
        "The server wants a login that it accepts. Set or renew the remote's user and its "
        "password or token.",
    ),
    _Cause(f"{_http('429')}|rate limit", "The server limits its requests. Update less often."),
    _Cause(
        rf"{_http('403')}|permission to\b.* denied|access to repository not granted",
        "The server denies this login permission. Grant it read access to the repository, or "
        "widen its token's scope.",
    ),
    _Cause(
        "permission denied|operation not permitted|insufficient permission",
        "Give Salt's user permission to use the path that the message names. It must own all of "
        "cachedir, where a command that ran as root may have left files.",
    ),
    _Cause(
        "certificate",
        "Check that the server's certificate is current and names this host, that this host trusts "
        "its authority, and that the clock is right. A proxy may be in the way.",
    ),
    _Cause(
        _NO_REPOSITORY,
        "Check that a git repository exists at that path, and that Salt's user has permission to "
        "read it and to enter each folder above it.",
        ("local",),
    ),
    _Cause(
        "failed to resolve path",
        "Nothing exists at that path. Restore or mount the repository, or correct the path.",
        ("local",),
    ),
    _Cause(
        rf"{_NO_REPOSITORY}|{_http('404|410')}|repository.* (not found|not exported)|not be found",
        "The server has no such repository, or hides it from this login. Check the path in its "
        "URL, and the login's access.",
    ),
    _Cause(
        _http(r"5\d\d"),
        "The fault is on the server's side, or a proxy's. The next update tries again.",
    ),
    _Cause(
        "(not|cannot|failed to) resolve|name resolution|name or service not known|lookup address",
        "The host's name does not resolve. Check its spelling, and this host's DNS.",
    ),
    _Cause(
        "hotpath_git_timeout",
        "Check the server and the network to it. If it is only slow, raise hotpath_git_timeout.",
    ),
    _Cause(
        "timed out|unreachable|no route to host",
        "The server does not answer. Check that it is up, and the route and firewalls to it.",
    ),
    _Cause(
        "connection refused|(couldn't|could not|cannot|failed to|unable to) connect",
        "Check that the git server is running on that host and port, and no firewall blocks it.",
    ),
    _Cause(
        "connection (reset|closed)|hung up|early eof|broken pipe|unexpected (eof|disconnect)",
        "The connection broke. If that repeats, read the logs of the server and of any proxy.",
    ),
    _Cause(
        r"\b(ssl|tls|gnutls)(\b|_)",
        "The TLS connection failed. Check that the port speaks HTTPS, and any proxy on the way.",
    ),
    _Cause(
        "corrupt|bad object|is damaged|object .* is missing",
        "Run git fsck in the server's repository. If that is sound, delete the remote's cache, "
        "which the status names under folder.",
    ),
    _Cause(
        "its url|url has|unsupported url|neither a url|url must",
        "Correct its URL, and restart.",
    ),
)
#: GitPython, for one, drops the line in which ssh names the cause.
_UNKNOWN_CAUSE = "For more detail, run git ls-remote on it as Salt's user, and read Salt's log."


def fix(remote: Mapping[str, Any]) -> str:
    """Return the advice for one of the status's ``remotes``."""
    # The words within a URL, a path or a host's name say nothing about the cause.
    words = str(remote["last_error"]).lower().split()
    error = " ".join(word for word in words if not re.search(r"/|\w\.\w", word))
    kind = _kind(remote["url"])
    for cause in _CAUSES:
        if (kind in cause.kinds or not cause.kinds) and re.search(cause.pattern, error):
            return cause.fix
    return _UNKNOWN_CAUSE


def _kind(url: str) -> str:
    scheme, has_scheme, _ = url.lower().partition("://")
    if scheme == "file" or url.startswith("/"):
        return "local"
    return "ssh" if "ssh" in scheme or not has_scheme else "other"
