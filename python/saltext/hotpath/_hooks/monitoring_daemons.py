"""Wraps each daemon's main loop, which starts once the daemon has detached and switched user.

The wrapper registers the process as the daemon, for the status. It passes all arguments on unread,
so it needs no check of the signature.
"""

from __future__ import annotations

import contextlib
import functools
import os
from types import ModuleType
from typing import Any

from saltext.hotpath import _files
from saltext.hotpath._core import log_once

#: The class, the method and the daemon's role, by module.
_MAIN_LOOPS = {
    "salt.master": [("Master", "start", "master")],
    "salt.minion": [("MinionManager", "tune_in", "minion"), ("SyndicManager", "tune_in", "syndic")],
}


def wrap(module: ModuleType) -> None:
    for name, method, role in _MAIN_LOOPS[module.__name__]:
        owner = getattr(module, name)
        setattr(owner, method, _as_daemon(role, getattr(owner, method)))


def _as_daemon(role: str, stock: Any) -> Any:
    @functools.wraps(stock)
    def main_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            try:
                from saltext.hotpath._core import daemon
                from saltext.hotpath._monitoring import recorder

                stack.enter_context(recorder.running(role, self.opts))
                if daemon.current and daemon.current.folder:
                    _report_damage(daemon.current)
            except Exception as error:
                # If a part is on, the damage to the install has been logged already.
                if not _files.DAMAGE:
                    log_once.warning(f"hotpath.status cannot report on this {role}: {error!r}")
            return stock(self, *args, **kwargs)

    return main_loop


def _report_damage(daemon: Any) -> None:
    """Check that the daemon's new user can read our files. A doctor run by root cannot tell."""
    if os.geteuid() != _files.AT_START.user and (damage := _files.current_damage()):
        log_once.warning(f"The {daemon.role} runs on the code that it read as root, since {damage}")
        daemon.publish("install", {"message": damage.message, "fix": damage.fix})
