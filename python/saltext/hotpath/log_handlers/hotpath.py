"""Checks the config and the parts as a Salt program starts. It adds no log handler.

Log handlers are the first modules that Salt loads with a program's options, before it forks. So a
problem that is logged here is logged once, and not by each child.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import warnings

import salt._logging

# A module that lacks this gets a copy of the options, which takes Salt 3008 milliseconds.
with contextlib.suppress(ImportError):
    from salt.loader.dunder import __opts__

_NO_HANDLER = False, "saltext-hotpath has no log handler"


def __virtual__() -> tuple[bool, str]:
    try:
        # Importing `_files` verifies the install, even if the package's ``__init__.py`` is damaged.
        from saltext.hotpath import _files, _git, _hooks, config
        from saltext.hotpath._core import log_once, parts
    except Exception:
        return _NO_HANDLER  # The package logs that it is damaged.
    opts = salt._logging.get_logging_options_dict()
    if opts is None:
        opts = __opts__.value() if hasattr(__opts__, "value") else __opts__
    elif opts is _hooks.checked_options:
        return _NO_HANDLER  # Salt sets up logging again in each job.
    _hooks.checked_options = opts
    _hooks.skip_unused_seams(opts)
    if opts.get("user") != "root" and _files.has_private_dist_info():
        _import_pkg_resources()
    # The real log handlers are in place by now, but Salt's buffering start-up handler is too. It
    # would replay our messages to them, so that each was written twice.
    startup_handler = salt._logging.get_temp_handler()
    logging.root.removeHandler(startup_handler)
    try:
        for error in config.faults(opts):
            log_once.error(error)
        if opts.get(config.GIT_REMOTES.key):
            from saltext.hotpath._git import remote_settings

            for error, _ in remote_settings.faults(opts):
                log_once.error(error)
        parts.check_at_startup(opts)
        if any(_git.is_named(role, opts) for role in _git.ROLES):
            # Load the native module now: after a switch of user it may be unreadable.
            parts.can_run(_git.PART, opts)
    finally:
        if startup_handler is not None:
            logging.root.addHandler(startup_handler)
    return _NO_HANDLER


def _import_pkg_resources() -> None:
    """Import pkg_resources while the process is still root.

    Older Salts import it after switching user, and it then fails on a dist-info folder that only
    root can read.
    """
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("pkg_resources")
