"""Keeps the secrets in a remote's URL out of all that is shown, and hides whatever may be one.

The status needs this where the native module is not loaded, so ``src/git/redact.rs`` has the same
rule. The cases in ``tests/redaction.tsv`` hold both, and ``docs/monitoring.md`` states it.
"""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import Iterable, Iterator

REDACTED = "<redacted>"

#: Hiding a shorter secret wherever it occurs would garble a message, and so give the secret away.
_MIN_SECRET_LENGTH = 4
#: A shorter user beside a password is taken for a name, such as ``salt``, and not for a token.
_MIN_TOKEN_LENGTH = 12

_BRANCH = re.compile(r"\s*[^\s:/][^\s:]*\s+", re.ASCII)
_SCHEME_END = re.compile(r"://|%3a%2f%2f", re.IGNORECASE)
_QUERY_MARK = re.compile(r"[?#&;]|%3f|%23", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"\[.*|[^:%]*(:[0-9]*)?", re.DOTALL)
_WORD = re.compile(r"[0-9A-Za-z\x80-\U0010ffff]+")
_OPENERS, _CLOSERS = "'\"`([{", "'\"`)]}:,."


def remote(written: str) -> str:
    """Return one URL, which may follow the name of a branch, without its login and query."""
    branch, url = _split_branch(written)
    return branch + _Url(url).redacted()


def text(message: str, remotes: Iterable[str] = (), secrets: Iterable[str] = ()) -> str:
    """Redact each URL in `message`. Hide `secrets`, and those of `remotes`, anywhere in it."""
    urls = [_Url(_split_branch(written)[1]) for written in remotes]
    for url in urls:
        message = message.replace(url.scheme + url.rest, url.redacted())
    known = {*secrets, *(secret for url in urls for secret in url.secrets())}
    known |= {urllib.parse.unquote(secret) for secret in known}
    for secret in sorted(known, key=lambda it: (-len(it), it)):
        if len(secret) >= _MIN_SECRET_LENGTH:
            pieces = message.split(REDACTED)
            message = REDACTED.join(piece.replace(secret, REDACTED) for piece in pieces)
    message = re.sub(r"\S+", lambda found: _redact_word(found[0]), message, flags=re.ASCII)

    # A client takes a login such as me:12/ab for a host, a port and a path, and names each apart.
    misread = {word.lower() for url in urls for word in _WORD.findall(url.misread_login())}
    return REDACTED.join(
        _WORD.sub(lambda found: REDACTED if found[0].lower() in misread else found[0], piece)
        for piece in message.split(REDACTED)
    )


def provider_text(message: str, provider: object) -> str:
    """Redact a message about a remote of a stock provider, whose options hold secrets too."""
    written, proxy, *secrets = (
        str(getattr(provider, name, None) or "")
        for name in ("id", "proxy", "password", "passphrase")
    )
    return text(message, [written, proxy if "://" in proxy else f"http://{proxy}"], secrets)


def _split_branch(written: str) -> tuple[str, str]:
    end = found.end() if (found := _BRANCH.match(written)) else 0
    return written[:end], written[end:]


def _redact_word(word: str) -> str:
    start = len(word) - len(word.lstrip(_OPENERS))
    url = word[start:].rstrip(_CLOSERS)
    may_be_url = (
        _SCHEME_END.search(url)
        or ("@" in url and (":" in url or "/" in url))
        or _has_parameter(url)
    )
    return word[:start] + _Url(url).redacted() + word[start + len(url) :] if may_be_url else word


def _has_parameter(url: str) -> bool:
    mark = _QUERY_MARK.search(url)
    return mark is not None and "=" in url[mark.end() :]


class _Url:
    """A URL, cut into its scheme and the rest, and where in the rest a secret may be."""

    def __init__(self, url: str) -> None:
        found = _SCHEME_END.search(url)
        if found and re.search("[:@?#&;]", url[: found.start()].replace("::", "")):
            found = None
        self.scheme, self.rest = (url[: found.end()], url[found.end() :]) if found else ("", url)
        #: All of `rest` before the first index is hidden, and all from the second on.
        self.login_end, self.query_start = self._find_secrets(self.scheme.lower(), self.rest)

    @staticmethod
    def _find_secrets(scheme: str, rest: str) -> tuple[int, int]:
        end = len(rest)
        if scheme and not scheme.endswith("://"):
            return end, end

        is_path = scheme.endswith("file://") or not (scheme or rest.startswith("//"))
        if is_path and rest.startswith("/") and not _SCHEME_END.search(rest):
            mark = _QUERY_MARK.search(rest)
            return 0, mark.end() if mark and _has_parameter(rest) else end

        at, slash = rest.rfind("@"), rest.find("/")
        # Up to here is a login, in which only ? and # could also start a query.
        login_limit = min(at, slash) if slash >= 0 else at
        marks = (it for it in _QUERY_MARK.finditer(rest) if it[0] in "?#" or it.end() > login_limit)
        mark = next(marks, None)
        query_start = mark.end() if mark else end
        if at >= 0:
            return 0 if _is_ssh_user(scheme, rest[:at], rest[at + 1 :]) else at, query_start
        authority = rest[: mark.start() if mark else end].partition("/")[0]
        return end if scheme and not _HOST_AND_PORT.fullmatch(authority) else 0, query_start

    def redacted(self) -> str:
        if self.login_end and self.login_end >= self.query_start:
            return self.scheme + REDACTED
        login = REDACTED if self.login_end else ""
        query = REDACTED if self.query_start < len(self.rest) else ""
        return self.scheme + login + self.rest[self.login_end : self.query_start] + query

    def secrets(self) -> Iterator[str]:
        """Yield the hidden parts, and the pieces of them that a message may quote alone."""
        login, query = self.rest[: self.login_end], self.rest[self.query_start :]
        user, _, password = login.partition(":")
        yield from (login, password, query)
        if len(user) >= _MIN_TOKEN_LENGTH or not password:
            yield user
        for parameter in re.split("[?#&;]", query):
            value = parameter.partition("=")[2]
            yield from (parameter, value, *(value or parameter).split("/"))

    def misread_login(self) -> str:
        login = self.rest[: self.login_end]
        return login if re.search("[/?#]", login) or not self.scheme else ""


def _is_ssh_user(scheme: str, login: str, place: str) -> bool:
    """Over SSH a plain user is no secret. Over HTTP it is where tokens go."""
    if re.search("[:/@%?#]", login):
        return False
    if scheme:
        return scheme.endswith(("ssh://", "ssh+git://"))
    # As in git@host:path. With only a number after the colon, it may be a proxy.
    host, colon, path = place.partition(":")
    return bool(colon) and "/" not in host and not re.fullmatch("[0-9]+/?", path)
