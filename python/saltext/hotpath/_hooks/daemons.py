"""The main loop of each daemon, which begins once it has detached and taken its user."""

from __future__ import annotations

import contextlib
import functools
import os
from types import ModuleType
from typing import Any

from saltext.hotpath import _files
from saltext.hotpath._core import log_once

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

                stack.enter_context(daemon.running(role, self.opts))
                if daemon.current and daemon.current.folder:
                    _report_faulty_files(daemon.current)
            except Exception as error:
                # The package has logged its damage already, if a part is on.
                if not _files.DAMAGE:
                    log_once.warning(f"hotpath.status cannot report on this {role}: {error!r}")
            return stock(self, *args, **kwargs)

    return main_loop


def _report_faulty_files(daemon: Any) -> None:
    """Check what the daemon's new user can read. A doctor that runs as root could not tell."""
    if os.geteuid() != _files.AT_START.user and (fault := _files.present_fault()):
        log_once.warning(f"The {daemon.role} runs on what it has read as root, since {fault}")
        daemon.publish("install", {"message": fault.message, "fix": fault.fix})
