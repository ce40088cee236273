"""Reads the config as it is on disk now, which may differ from what a running daemon has read."""

from __future__ import annotations

import os
from collections.abc import Mapping

import salt.config

from saltext.hotpath import config
from saltext.hotpath._core import store

#: Salt's own keys that decide what the git parts do.
_GIT_KEYS = ("gitfs_", "git_pillar_", "winrepo_", "ext_pillar", "fileserver_backend")


class UnreadableError(Exception):
    """The config files do not parse, so Salt could not start with them. Salt has logged why."""


class ConfigDigests:
    """A hash of each config value that needs a restart. The values themselves may hold passwords.

    The attributes' names are keys in ``daemon.json``.
    """

    def __init__(
        self, ours: dict[str, str], git: dict[str, str] | None, beacons: str | None = None
    ) -> None:
        self.ours = ours
        #: None unless the files could be read: Salt changes some of these options as it runs.
        self.git = git
        #: None unless the files could be read, and always None on a master.
        self.beacons = beacons

    def changes_since(self, earlier: ConfigDigests, running_beacons: str | None) -> list[str]:
        """Return the keys that differ. `running_beacons` is the digest of the beacons in use."""
        new, old = self.ours, earlier.ours
        # ``beacons.save`` changes the files too, but to the beacons that are already running.
        if self.beacons and earlier.beacons and self.beacons != running_beacons:
            new, old = {**new, "beacons": self.beacons}, {**old, "beacons": earlier.beacons}
        if self.git is not None and earlier.git is not None:
            new, old = {**new, **self.git}, {**old, **earlier.git}
        return sorted(key for key in {*new, *old} if new.get(key) != old.get(key))


def read(opts: config.Opts) -> config.Opts:
    """Return the keys that the config files of `opts` set, or `opts` if they are inaccessible.

    That can happen because Salt reads the files as root, and then switches user.
    """
    path = opts.get("conf_file")
    if not path or not os.access(path if os.path.exists(path) else os.path.dirname(path), os.R_OK):
        return opts
    try:
        # The empty arguments stop an environment variable from selecting another file.
        saved = dict(salt.config.load_config(path, "", default_path=""))
        for include in (opts.get("default_include"), saved.get("include")):
            saved.update(
                salt.config.include_config(include, path, False, exit_on_config_errors=True)
            )
    except PermissionError:
        return opts
    except (Exception, SystemExit) as error:
        raise UnreadableError from error
    return saved


def digests(opts: config.Opts) -> ConfigDigests:
    saved = read(opts)
    ours = {key: setting.judge(saved)[0] for key, setting in config.SETTINGS.items()}
    ours["hotpath"] = sorted(config.parse(saved.get("hotpath")).parts)
    ours.update(
        {f"{role}_provider": saved.get(f"{role}_provider") or "" for role in config.GIT_ROLES}
    )
    git = {key: value for key, value in saved.items() if str(key).startswith(_GIT_KEYS)}
    if saved is opts:
        return ConfigDigests(_digest_each(ours), git=None)
    beacons = beacons_digest(saved) if opts.get("__role") == "minion" else None
    return ConfigDigests(_digest_each(ours), _digest_each(git), beacons)


def beacons_digest(opts: config.Opts) -> str:
    return store.digest(_canonical(opts.get("beacons") or {}))


def _canonical(value: object) -> str:
    """Return a string for `value` that does not depend on the order of its keys."""
    if isinstance(value, Mapping):
        pairs = sorted(f"{key}: {_canonical(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_canonical, value))}]"
    return repr(value)


def _digest_each(values: config.Opts) -> dict[str, str]:
    return {key: store.digest(value) for key, value in values.items()}
