"""The config as it is on disk now, which a daemon reads only when it starts."""

from __future__ import annotations

import os
from collections.abc import Mapping

import salt.config

from saltext.hotpath import _git, config
from saltext.hotpath._core import store

#: Salt's own keys that decide what the git parts do.
_GIT_KEYS = ("gitfs_", "git_pillar_", "winrepo_", "ext_pillar", "fileserver_backend")


class UnreadableError(Exception):
    """Salt could not start with these files. It has logged why."""


class Fingerprint:
    """A digest of each key that matters. The values may hold passwords."""

    def __init__(
        self, ours: dict[str, str], git: dict[str, str] | None, beacons: str | None = None
    ) -> None:
        self.ours = ours
        #: Only from files: Salt changes some of these in its options as it runs.
        self.git = git
        #: Likewise, and only on a minion.
        self.beacons = beacons

    def changes_since(self, then: Fingerprint, running_beacons: str | None) -> list[str]:
        new, old = self.ours, then.ours
        # ``beacons.save`` changes the files too, but to what is in force already.
        if self.beacons and then.beacons and self.beacons != running_beacons:
            new, old = {**new, "beacons": self.beacons}, {**old, "beacons": then.beacons}
        if self.git is not None and then.git is not None:
            new, old = {**new, **self.git}, {**old, **then.git}
        return sorted(key for key in {*new, *old} if new.get(key) != old.get(key))


def read(opts: config.Opts) -> config.Opts:
    """Return the keys that the files of `opts` set, or `opts` itself if they are out of reach.

    They can be: Salt reads them as root, and then changes its user.
    """
    path = opts.get("conf_file")
    if not path or not os.access(path if os.path.exists(path) else os.path.dirname(path), os.R_OK):
        return opts
    try:
        # With these, no variable of the environment names another file.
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


def fingerprint(opts: config.Opts) -> Fingerprint:
    saved = read(opts)
    ours = {key: setting.judge(saved)[0] for key, setting in config.SETTINGS.items()}
    ours["hotpath"] = sorted(config.parse(saved.get("hotpath")).parts)
    ours.update({f"{role}_provider": saved.get(f"{role}_provider") or "" for role in _git.ROLES})
    git = {key: value for key, value in saved.items() if str(key).startswith(_GIT_KEYS)}
    if saved is opts:
        return Fingerprint(_digests(ours), git=None)
    beacons = beacons_digest(saved) if opts.get("__role") == "minion" else None
    return Fingerprint(_digests(ours), _digests(git), beacons)


def beacons_digest(opts: config.Opts) -> str:
    return store.digest(_canonical(opts.get("beacons") or {}))


def _canonical(value: object) -> str:
    """Return a text for `value` that does not depend on the order of its keys."""
    if isinstance(value, Mapping):
        pairs = sorted(f"{key}: {_canonical(it)}" for key, it in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_canonical, value))}]"
    return repr(value)


def _digests(values: config.Opts) -> dict[str, str]:
    return {key: store.digest(value) for key, value in values.items()}
