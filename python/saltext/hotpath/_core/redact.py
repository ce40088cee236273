"""Removes the secrets in a git remote's URL from text, and hides whatever might be a secret.

``src/git/spec/redact.rs`` has the same rule. This copy exists because the status must work without
the native module. ``tests/redaction.tsv`` tests both, and ``docs/monitoring.md`` states the rule.
"""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import Iterable, Iterator

REDACTED = "<redacted>"

#: A shorter secret is not searched for in messages. It would match inside ordinary words, and the
#: gaps would reveal it.
_MIN_SECRET_LENGTH = 4
#: If a login has a password, a shorter user counts as a name, such as ``salt``, and not as a token.
_MIN_TOKEN_LENGTH = 12

_BRANCH = re.compile(r"\s*[^\s:/][^\s:]*\s+", re.ASCII)
_SCHEME_END = re.compile(r"://|%3a%2f%2f", re.IGNORECASE)
_QUERY_MARK = re.compile(r"[?#&;]|%3f|%23", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"\[.*|[^:%]*(:[0-9]*)?", re.DOTALL)
_WORD = re.compile(r"[0-9A-Za-z\x80-\U0010ffff]+")
_OPENERS, _CLOSERS = "'\"`([{", "'\"`)]}:,."


def remote(written: str) -> str:
    """Redact the login and the query of one URL. A branch name may precede it, as in git_pillar."""
    branch, url = _split_branch(written)
    return branch + _Url(url).redacted()


def text(message: str, remotes: Iterable[str] = (), secrets: Iterable[str] = ()) -> str:
    """Redact each URL in `message`. Also hide `secrets`, and those in `remotes`, anywhere in it."""
    urls = [_Url(_split_branch(written)[1]) for written in remotes]
    for url in urls:
        message = message.replace(url.scheme + url.rest, url.redacted())
    known = {*secrets, *(secret for url in urls for secret in url.secrets())}
    known |= {urllib.parse.unquote(secret) for secret in known}
    for secret in sorted(known, key=lambda secret: (-len(secret), secret)):
        if len(secret) >= _MIN_SECRET_LENGTH:
            pieces = message.split(REDACTED)
            message = REDACTED.join(piece.replace(secret, REDACTED) for piece in pieces)
    message = re.sub(r"\S+", lambda match: _redact_word(match[0]), message, flags=re.ASCII)

    # A git client reads a login such as me:12/ab as a host, a port and a path, and its error may
    # quote each piece separately.
    misread = {word.lower() for url in urls for word in _WORD.findall(url.misread_login())}
    return REDACTED.join(
        _WORD.sub(lambda match: REDACTED if match[0].lower() in misread else match[0], piece)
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
    """Split ``<branch> <url>``. The branch keeps its trailing space, and may be empty."""
    end = match.end() if (match := _BRANCH.match(written)) else 0
    return written[:end], written[end:]


def _redact_word(word: str) -> str:
    """Redact `word` if it may be a URL. Quotes and punctuation around it are kept."""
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
    """A URL, split into its scheme and the rest, with the spans of the rest that may be secret."""

    def __init__(self, url: str) -> None:
        match = _SCHEME_END.search(url)
        if match and re.search("[:@?#&;]", url[: match.start()].replace("::", "")):
            match = None
        self.scheme, self.rest = (url[: match.end()], url[match.end() :]) if match else ("", url)
        #: ``rest[:login_end]`` and ``rest[query_start:]`` are hidden.
        self.login_end, self.query_start = self._find_secrets(self.scheme.lower(), self.rest)

    @staticmethod
    def _find_secrets(scheme: str, rest: str) -> tuple[int, int]:
        """Return where the login ends and where the query starts, as indexes into `rest`."""
        end = len(rest)
        if scheme and not scheme.endswith("://"):
            return end, end

        is_path = scheme.endswith("file://") or not (scheme or rest.startswith("//"))
        if is_path and rest.startswith("/") and not _SCHEME_END.search(rest):
            mark = _QUERY_MARK.search(rest)
            return 0, mark.end() if mark and _has_parameter(rest) else end

        at, slash = rest.rfind("@"), rest.find("/")
        # The text before this index is a login. There, & and ; are ordinary characters, and only ?
        # and # can start a query.
        login_limit = min(at, slash) if slash >= 0 else at
        marks = (
            match
            for match in _QUERY_MARK.finditer(rest)
            if match[0] in "?#" or match.end() > login_limit
        )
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
        """Yield the hidden spans, and each piece of them that a message may quote by itself."""
        login, query = self.rest[: self.login_end], self.rest[self.query_start :]
        user, _, password = login.partition(":")
        yield from (login, password, query)
        if len(user) >= _MIN_TOKEN_LENGTH or not password:
            yield user
        for parameter in re.split("[?#&;]", query):
            value = parameter.partition("=")[2]
            yield from (parameter, value, *(value or parameter).split("/"))

    def misread_login(self) -> str:
        """Return the login, if a git client could mistake it for a host, a port or a path."""
        login = self.rest[: self.login_end]
        return login if re.search("[/?#]", login) or not self.scheme else ""


def _is_ssh_user(scheme: str, login: str, location: str) -> bool:
    """Return whether `login` is a plain SSH user. Over HTTP, a plain user may be a token."""
    if re.search("[:/@%?#]", login):
        return False
    if scheme:
        return scheme.endswith(("ssh://", "ssh+git://"))
    # The scp-like form, git@host:path. If only a number follows the colon, it may be a proxy's
    # token@host:port instead.
    host, colon, path = location.partition(":")
    return bool(colon) and "/" not in host and not re.fullmatch("[0-9]+/?", path)
