"""Reads and validates Salt's options for one remote: global, per remote and per saltenv."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import salt.config
import salt.utils.data
import salt.utils.gitfs
from salt.exceptions import FileserverConfigError

from saltext.hotpath import config
from saltext.hotpath._core import log_once, redact, saved_config, store
from saltext.hotpath._git import (
    Declared,
    configured,
    is_named,
    may_be_commit_id,
    remote_settings,
    transports,
)
from saltext.hotpath._git.signers import Signers, choose
from saltext.hotpath._native import GitRemote

log = logging.getLogger(__name__)

#: Each role's global and per-remote options, with values for when Salt has no default.
_COMMON: dict[str, Any] = {
    "ssl_verify": True,
    "refspecs": ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"],
    "fallback": "",
    "proxy": "",
    "depth": 0,
    "user": "",
    "password": "",
    "pubkey": "",
    "privkey": "",
    "passphrase": "",
    "insecure_auth": False,
}
_REFS: dict[str, Any] = {
    "base": "master",
    "root": "",
    "ref_types": ["branch", "tag", "sha"],
    "disable_saltenv_mapping": False,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gitfs": {
        **_COMMON,
        **_REFS,
        "mountpoint": "",
        "saltenv_whitelist": [],
        "saltenv_blacklist": [],
        "update_interval": 60,
    },
    "git_pillar": {**_COMMON, **_REFS, "env": ""},
    "winrepo": _COMMON,
}
_PER_REMOTE_ONLY = {
    "gitfs": ("name", "all_saltenvs", "saltenv"),
    "git_pillar": ("name", "all_saltenvs", "mountpoint"),
    # Like Salt 3008.7, winrepo accepts the last two and ignores them.
    "winrepo": ("name", "all_saltenvs", "mountpoint"),
}
#: These options apply whatever a caller declares. Stock adds the credentials by itself, and we
#: accept the others on every Salt version.
_ALWAYS_ACCEPTED = (
    *salt.utils.gitfs.AUTH_PARAMS,
    "proxy",
    "depth",
    "ref_types",
    "disable_saltenv_mapping",
)

#: A greater depth means the whole history.
_MAX_DEPTH = 65535


@functools.cache
def global_keys(role: str) -> tuple[str, ...]:
    """Return the keys of Salt's options that apply to each remote of `role`."""
    return (
        *(f"{role}_{name}" for name in (*_DEFAULTS[role], "branch", "saltenv", "global_lock")),
        *(key for key in config.SETTINGS if key.startswith("hotpath_git_")),
    )


#: Every key of Salt's options on which a ``GitFS`` depends.
GITFS_KEYS = (
    *global_keys("gitfs"),
    *("gitfs_provider", "hotpath"),
    *("cachedir", "sock_dir", "user", "__role"),
    *("fileserver_events", "hash_type", "file_buffer_size"),
)


@dataclass(frozen=True, repr=False)
class Connection:
    """What the native module needs to fetch a remote. It holds secrets."""

    url: str
    #: ``builtin`` or ``git``.
    transport: str
    refspecs: list[str]
    user: str | None
    password: str | None
    insecure_auth: bool
    privkey: str | None
    pubkey: str | None
    passphrase: str | None
    #: Whether the ``git`` command also tries without the login above.
    is_login_optional: bool
    ssl_verify: bool
    #: Whether the ``git`` command checks certificates even if its ``http.sslVerify`` is false.
    overrides_git_ssl_verify: bool
    proxy: str | None
    known_hosts: list[str]
    #: The file for the keys of hosts that are trusted on first use.
    remembered_hosts: str
    strict_host_keys: bool
    #: With 0, the whole history is fetched.
    depth: int
    submodules: bool
    timeout: int
    global_lock: bool
    is_guest: bool
    signers: Signers | None


class Options:
    """One entry of ``gitfs_remotes``, a git ``ext_pillar`` or ``winrepo_remotes``."""

    def __init__(
        self, role: str, opts: config.Opts, entry: object, declared: Declared | None = None
    ) -> None:
        self.role = role
        self._opts = opts
        self.entry, self.declared = entry, declared or Declared()
        valid, self._global = _option_names(role, self.declared)
        first, own = next(iter(entry.items())) if isinstance(entry, dict) and entry else (entry, {})
        if not isinstance(first, str):
            self.id = self.written = f"<{type(first).__name__}>"
            self.refuse("a remote must be a string, so it may need quotes")
        #: The remote as it is written in the config, with any password.
        self.written = first
        self.id = GitRemote.redact(first)
        self.branch, self.url = configured.split_branch(role, opts, first.strip())

        self._own = self._pairs(own, "its options")
        if isinstance(entry, dict) and (not self._own or len(entry) > 1):
            self.refuse("its options must be a list, indented under it. With none, drop the colon")
        for key in self._own.keys() - set(valid):
            self.refuse(f"'{key}' is no option. These are: {', '.join(valid)}")
        if role == "git_pillar" and self.branch != "__env__" and "base" in self._own:
            self.refuse("base applies only if the branch is __env__")
        for key in self.extras():
            if key in self._global and f"{role}_{key}" not in opts:
                self.refuse(f"its option '{key}' needs a default, {role}_{key}, in the config")

    def extras(self) -> set[str]:
        """Return the names of the options that mean something only to the constructor's caller."""
        known = {"branch", *_DEFAULTS[self.role], *_PER_REMOTE_ONLY[self.role]}
        return {*self._own, *self._global} - known

    def attributes(self) -> dict[str, Any]:
        """Return each option that has a value, with the type that it has on a stock remote."""
        as_stock = salt.utils.gitfs.enforce_types
        shared = {name: as_stock(name, self._value(name)) for name in self._global}
        own = salt.utils.data.repack_dictlist(
            [{name: value} for name, value in self._own.items()],
            strict=True,
            recurse=True,
            key_cb=str,
            val_cb=as_stock,
        )
        return {**shared, **own}

    def refuse(self, reason: str) -> NoReturn:
        """Log and raise a configuration error about this remote."""
        # The reason may quote a secret from the config, as when a URL was indented as an option.
        reason = redact.text(reason, [self.written])
        message = f"Invalid configuration of {self.role} remote '{self.id}': {reason}"
        log.critical("%s", message)
        raise FileserverConfigError(f"Failed to load {self.role}. {message}")

    def _value(self, name: str) -> Any:
        if name in self._own:
            return self._own[name]
        default = _DEFAULTS[self.role].get(name)
        return self._opts.get(f"{self.role}_{name}", default) if name in self._global else default

    def text(self, name: str) -> str:
        value = self._value(name)
        return "" if value is None else str(value)

    def words(self, name: str) -> list[str]:
        value = self._value(name)
        items = value if isinstance(value, (list, tuple)) else self.text(name).split(",")
        return [word for item in items if (word := str(item).strip())]

    def flag(self, name: str) -> bool:
        value = self._value(name)
        truth = _DEFAULTS[self.role][name] if value in (None, "") else config.as_bool(value)
        if truth is None:
            self.refuse(f"{name} must be true or false")
        return bool(truth)

    def update_interval(self) -> int:
        try:
            return max(0, int(self._value("update_interval") or 0))
        except (TypeError, ValueError):
            self.refuse("update_interval must be a number of seconds")

    def depth(self) -> int:
        """Return how many commits of each ref to fetch, or 0 for the whole history."""
        try:
            depth = int(self._value("depth") or 0)
        except (TypeError, ValueError, OverflowError):
            log_once.warning(
                f"The depth of {self.role} remote '{self.id}' is not a number of commits, "
                "so the whole history is fetched"
            )
            return 0
        # Salt 3008 fills in a 1 that nobody asked for, and that only gitcli obeys.
        may_be_default = depth == 1 and "depth" not in self._own and not self._replaces_gitcli()
        if may_be_default and _is_default_depth(self._opts, self.role):
            return 0
        return depth if 0 < depth <= _MAX_DEPTH and not self._pins_a_commit() else 0

    def _pins_a_commit(self) -> bool:
        return any(map(may_be_commit_id, self.configured_refs()))

    def configured_refs(self) -> list[str]:
        refs = [self.branch, *map(self.text, ("base", "fallback", "all_saltenvs"))]
        if self.role == "gitfs":
            refs += [
                settings.get("ref", "")
                for by_env in self.saltenvs()
                for settings in by_env.values()
            ]
        return refs

    def ref_types(self) -> list[str]:
        valid: list[str] = _REFS["ref_types"]
        if self.role == "winrepo":
            return valid
        kinds = [word.lower() for word in self.words("ref_types")]
        for kind in set(kinds) - set(valid):
            self.refuse(f"'{kind}' is not one of the ref_types: {', '.join(valid)}")
        return kinds

    def saltenvs(self) -> tuple[dict[str, dict[str, str]], dict[str, dict[str, str]]]:
        """Return this remote's settings for single saltenvs, and the global ones."""

        def read(value: object, what: str) -> dict[str, dict[str, str]]:
            return {
                saltenv: {
                    key: "" if item is None else str(item)
                    for key, item in self._pairs(settings, what).items()
                }
                for saltenv, settings in self._pairs(value, what).items()
            }

        shared = self._opts.get("gitfs_saltenv")
        return read(self._own.get("saltenv"), "saltenv"), read(shared, "gitfs_saltenv")

    def _pairs(self, value: object, what: str) -> dict[str, Any]:
        """Flatten Salt's list of one-key mappings. A plain mapping is accepted too."""
        items: Any = value if isinstance(value, (list, tuple)) else [value or {}]
        if not all(isinstance(item, Mapping) for item in items):
            self.refuse(f"{what} must be a list of 'key: value' items")
        return {str(key): setting for item in items for key, setting in item.items()}

    def own_settings(self) -> Mapping[str, object]:
        """Return what ``hotpath_git_remotes`` sets for this remote."""
        opts = self._opts
        if not config.GIT_REMOTES.read(opts):
            return {}
        if self.role == "git_pillar" and configured.is_on_demand(self.entry, opts):
            return remote_settings.of_on_demand(self.url, configured.without_on_demand(opts))
        name = self.text("name") or None
        target = remote_settings.target_of(self.role, name, self.branch, self.url)
        return remote_settings.of(target, opts)

    def signers(self) -> Signers | None:
        return choose(self.own_settings(), self._opts)

    def transport(self) -> str:
        return transports.resolve(self.own_settings().get("transport"), self.role, self._opts)

    def connection(self) -> Connection:
        opts = self._opts
        self._check_credentials()
        files = [
            "~/.ssh/known_hosts",
            "/etc/ssh/ssh_known_hosts",
            *config.GIT_KNOWN_HOSTS.read(opts),
        ]
        return Connection(
            url=self.url,
            transport=self.transport(),
            refspecs=self.words("refspecs"),
            user=self.text("user") or None,
            password=self.text("password") or None,
            insecure_auth=self.flag("insecure_auth"),
            privkey=os.path.expanduser(self.text("privkey")) or None,
            pubkey=os.path.expanduser(self.text("pubkey")) or None,
            passphrase=self.text("passphrase") or None,
            is_login_optional=self._is_login_optional(),
            ssl_verify=self.flag("ssl_verify"),
            overrides_git_ssl_verify=self._overrides_git_ssl_verify(),
            proxy=self.text("proxy") or None,
            known_hosts=[os.path.expanduser(file) for file in files],
            remembered_hosts=os.path.join(opts.get("cachedir", ""), "hotpath", "known_hosts"),
            strict_host_keys=config.GIT_STRICT_HOST_KEYS.read(opts),
            depth=self.depth(),
            submodules=config.GIT_SUBMODULES.read(opts),
            timeout=config.GIT_TIMEOUT.read(opts),
            global_lock=bool(opts.get(f"{self.role}_global_lock", True)),
            is_guest=store.is_guest(opts),
            signers=self.signers(),
        )

    def _is_login_optional(self) -> bool:
        """Return whether the site may have been signing in without the login in Salt's config.

        gitcli ignores a password, and offers an agent's keys beside a ``privkey``. GitPython
        refuses a remote's own login, but from Salt 3008 on it ignores a global one.
        """
        secrets = {name for name in ("password", "privkey") if self.text(name)}
        if not (secrets and transports.stock_would_run_git(self.role, self._opts)):
            return False
        return self._replaces_gitcli() or secrets.isdisjoint(self._own)

    def _replaces_gitcli(self) -> bool:
        return transports.stock_provider() == "gitcli" and not is_named(self.role, self._opts)

    def _overrides_git_ssl_verify(self) -> bool:
        """pygit2 and GitPython ignore the user's ``http.sslVerify``, but gitcli obeys it."""
        if self.transport() != "git" or transports.stock_provider() in ("pygit2", "gitpython"):
            return True
        return "ssl_verify" in self._own or _is_written(f"{self.role}_ssl_verify", self._opts)

    def _check_credentials(self) -> None:
        """Refuse at start-up the same credentials that stock refuses then."""
        scheme, has_scheme, _ = self.url.lower().partition("://")
        if scheme in ("http", "https"):
            if bool(self.text("user")) != bool(self.text("password")):
                self.refuse("user and password must be set together")
            if scheme == "http" and self.text("password") and not self.flag("insecure_auth"):
                self.refuse("a password goes over plain http only if insecure_auth is set")
        elif "ssh" in scheme if has_scheme else not self.url.startswith("/"):
            key = os.path.expanduser(self.text("privkey"))
            if key and not os.path.isfile(key):
                # Some people paste the key itself into this option, and that must not be logged.
                shown = "" if "PRIVATE KEY" in key else f" {key!r}"
                self.refuse(f"its privkey{shown} is not a file")


@functools.lru_cache(32)
def _option_names(role: str, declared: Declared) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the options that a remote may set, and those that have a global value."""
    overrides, own, shared = declared
    # Stock cannot build a remote with no overrides, so such a caller gets all the role's options.
    if not overrides:
        overrides, own = tuple(_DEFAULTS[role]), (*_PER_REMOTE_ONLY[role], *own)
    overrides += tuple(name for name in _DEFAULTS[role] if name in _ALWAYS_ACCEPTED)
    return tuple(dict.fromkeys(overrides + own)), frozenset(overrides + shared)


def _is_default_depth(opts: config.Opts, role: str) -> bool:
    """Return whether the role's global depth is Salt's default, and not in any config file."""
    key = f"{role}_depth"
    return key in salt.config.DEFAULT_MASTER_OPTS and not _is_written(key, opts)


def _is_written(key: str, opts: config.Opts) -> bool:
    return key in _written_keys(opts.get("conf_file"), opts.get("default_include"))


@functools.lru_cache(4)
def _written_keys(conf_file: str | None, default_include: str | None) -> frozenset[str]:
    try:
        saved = saved_config.read({"conf_file": conf_file, "default_include": default_include})
    except saved_config.UnreadableError:
        return frozenset()
    return frozenset(saved)


def normalize_path(path: str) -> str:
    """Normalise a ``root`` or ``mountpoint``: no scheme, no ``.``, and no surplus slashes."""
    names = path.split("://", 1)[-1].split("/")
    return "/".join(name for name in names if name not in ("", "."))
