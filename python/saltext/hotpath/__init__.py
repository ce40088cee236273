"""Rust replacements for the parts of Salt that leak, wedge or lose data.

Salt imports this package when it builds its first loader. The import installs the hooks, which pass
every call on to stock Salt until the options of the call turn a part on. See
``docs/internals/hooks.md``.

The rest of this file keeps Salt running on a damaged install. That code cannot live in another
file, since any other file may be the damaged one.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import sys
from types import ModuleType
from typing import Any

#: The message and the fix, if damage to the install kept the parts' hooks from being installed.
failure: tuple[str, str] | None = None

#: The hooks that are installed even in a damaged install: they record the daemon's status, and run
#: stock's beacons in place of ours. Any other hook might need the damaged file later.
_HOOKS_DESPITE_DAMAGE = (
    ("salt.master", "monitoring_daemons"),
    ("salt.minion", "monitoring_daemons"),
    ("salt.beacons", "beacon_ticks"),
)
_PROVIDER_KEYS = ("gitfs_provider", "git_pillar_provider", "winrepo_provider")


def verdict_on(message: str, fix: str) -> dict[str, Any]:
    """Return the doctor's result for an install that is too damaged to run the doctor's checks."""
    finding = {"severity": "serious", "check": "install_faulty", "message": message, "fix": fix}
    return {"findings": [finding], "retcode": 1}


def _install_hooks() -> tuple[str, str] | None:
    """Install the hooks. If the install is damaged, return the message and the fix."""
    damage = None
    try:
        damage = importlib.import_module(f"{__name__}._files").DAMAGE
        _hook_if_possible("salt.loader.lazy", "loader_files")
        if damage is None:
            importlib.import_module(f"{__name__}._hooks").install()
            return None
        for salt_module, hook in _HOOKS_DESPITE_DAMAGE:
            _hook_if_possible(salt_module, hook)
    except Exception as error:
        folder = os.path.dirname(__file__)
        log_handler = f"{folder}/log_handlers/hotpath.py"
        if os.path.exists(log_handler) and not os.access(log_handler, os.R_OK):
            # Salt would crash on loading that file. If this import raises, Salt logs the error and
            # skips our folders instead.
            raise
        if damage is None:
            # Blocking the native module makes every part stand down. Otherwise a part would report
            # that it is on, though its hooks are missing.
            sys.modules[f"{__name__}._native"] = None  # type: ignore[assignment]
            return (
                f"saltext-hotpath cannot be loaded from {folder}: {error}.",
                "Install it again, with --force-reinstall and under umask 022, and restart.",
            )
    return damage.message, damage.fix


def _hook_if_possible(salt_module: str, hook: str) -> None:
    """Apply one hook once `salt_module` is imported, and ignore any error in the hook."""

    def wrap(module: ModuleType) -> None:
        with contextlib.suppress(Exception):
            importlib.import_module(f"{__name__}._hooks.{hook}").wrap(module)

    importlib.import_module(f"{__name__}._hooks._imports").after_import(salt_module, wrap)


def _leave_work_to_stock(loader_class: Any, reason: str) -> None:
    """Log `reason` if the config turns a part on, and unset each ``*_provider: hotpath``.

    This wraps the loader's constructor, because Salt builds a loader from a program's options
    before it makes any git object from them.
    """
    stock = loader_class.__init__
    has_logged = False

    @functools.wraps(stock)
    def __init__(self: Any, module_dirs: Any, opts: Any = None, *args: Any, **kwargs: Any) -> None:
        nonlocal has_logged
        # Skip the loader of log handlers: logging is not ready yet, and its options are frozen.
        if opts and kwargs.get("tag") != "log_handlers":
            named = [
                key for key in _PROVIDER_KEYS if str(opts.get(key)).strip().lower() == "hotpath"
            ]
            if (named or opts.get("hotpath")) and not has_logged:
                has_logged = True
                logging.getLogger(__name__).error("Stock Salt runs, since %s", reason)
            if _may_have_signers(opts):
                _withhold_git_remotes(opts, reason)
            with contextlib.suppress(TypeError):
                for key in named:
                    opts[key] = None
        stock(self, module_dirs, opts, *args, **kwargs)

    loader_class.__init__ = __init__


def _may_have_signers(opts: Any) -> bool:
    is_global = opts.get("hotpath_git_signers") not in (None, False, "", [], ())
    return is_global or "sign" in str(opts.get("hotpath_git_remotes")).lower()


def _withhold_git_remotes(opts: Any, reason: str) -> None:
    """Let stock serve no git remote. The code that tells which have signers may be damaged."""
    message = f"No git remote is served, since the config has signers and {reason}"
    # Without a provider, winrepo's runner clones these by itself.
    with contextlib.suppress(TypeError):
        opts.update(winrepo_remotes=[], winrepo_remotes_ng=[])

    def init_remotes(self: Any, *_args: Any, **_kwargs: Any) -> None:
        self.remotes = []
        with contextlib.suppress(OSError):
            os.remove(self.env_cache)

    def checkout(*_args: Any, **_kwargs: Any) -> None:
        raise RuntimeError(message)  # Salt lists this in the pillar's ``_errors``.

    gitfs = importlib.import_module("salt.utils.gitfs")
    if gitfs.GitBase.init_remotes.__module__ != __name__:
        logging.getLogger(__name__).error("%s", message)
        gitfs.GitBase.init_remotes, gitfs.GitPillar.checkout = init_remotes, checkout


failure = _install_hooks()
if failure and (_lazy := sys.modules.get("salt.loader.lazy")):
    _leave_work_to_stock(_lazy.LazyLoader, " ".join(failure))
