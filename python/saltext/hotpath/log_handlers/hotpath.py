"""Adds no log handler. This is the first place where a Salt program shows us its options."""

from __future__ import annotations

import contextlib
import importlib
import logging
import warnings
from typing import TYPE_CHECKING

import salt._logging

if TYPE_CHECKING:
    from saltext.hotpath import config

    __opts__: config.Opts

_NO_HANDLER = False, "saltext-hotpath has no log handler"


def __virtual__() -> tuple[bool, str]:
    try:
        # `_files` checks the install, even if the package's own ``__init__.py`` is what is damaged.
        from saltext.hotpath import _files, _git, _hooks, config
        from saltext.hotpath._core import log_once, parts
    except Exception:
        return _NO_HANDLER  # The package logs that it is damaged.
    # These are the same options. But each job runs this too, and the loader's copy is slow to list.
    opts = salt._logging.get_logging_options_dict() or __opts__
    if opts.get("__cli") == "salt-minion":
        _hooks.leave_out_masters_seams()
    if opts.get("user") != "root" and _files.has_private_dist_info():
        _import_pkg_resources()
    # The real handlers are in place by now, but the start-up handler is not yet gone, and it
    # would replay to them each message that they have already written.
    replayer = salt._logging.get_temp_handler()
    logging.root.removeHandler(replayer)
    try:
        for fault in config.faults(opts):
            log_once.error(fault)
        parts.announce(opts)
        if any(_git.is_named(role, opts) for role in _git.ROLES):
            # Load the native module now: the program's next user may be unable to read it.
            parts.can_run(_git.PART, opts)
    finally:
        if replayer is not None:
            logging.root.addHandler(replayer)
    return _NO_HANDLER


def _import_pkg_resources() -> None:
    """Older Salts import this as their own user. It then fails on a dist-info that is root's."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("pkg_resources")
