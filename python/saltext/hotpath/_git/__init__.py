"""The git provider: replacements for Salt's ``GitFS``, ``GitPillar`` and ``WinRepo``.

`selection` decides which roles they serve. Every Salt program imports that module and this one, so
neither may import the native module.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from saltext.hotpath import config

PART = "git_provider"
NAME = "hotpath"
ROLES = config.GIT_ROLES


class NeedsStockError(Exception):
    """A constructor got an argument that only stock's own classes support."""


class Declared(NamedTuple):
    """The names of the options that a constructor's caller allows on its remotes."""

    per_remote_overrides: tuple[str, ...] = ()
    per_remote_only: tuple[str, ...] = ("name",)
    global_only: tuple[str, ...] = ()

    @classmethod
    def of(cls, *args: Iterable[str], **kwargs: Iterable[str]) -> Declared:
        """Take the arguments as Salt's ``init_remotes`` does."""
        return cls(*map(tuple, args), **{name: tuple(options) for name, options in kwargs.items()})


def is_named(role: str, opts: config.Opts) -> bool:
    """Return whether the config has ``<role>_provider: hotpath``."""
    return str(opts.get(f"{role}_provider")).strip().lower() == NAME


def may_have_signers(opts: config.Opts) -> bool:
    """Return whether to ask `signers` about a remote. This spares most programs its import."""
    settings = (config.GIT_SIGNERS, config.GIT_REMOTES)
    return any(opts.get(setting.key) is not None for setting in settings)


def may_be_commit_id(name: str) -> bool:
    return re.fullmatch("[0-9a-fA-F]{4,40}", name) is not None
