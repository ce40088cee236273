"""Starts the alert forwarder with the master's engines, in ``salt.engines.start_engines``."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath import _monitoring
from saltext.hotpath._hooks._shape import require

_ALERTING_PARTS = {"git_locks", "git_provider", "request_broker"}


def wrap(module: ModuleType) -> None:
    stock = require(module, "start_engines", "opts", "proc_mgr", "proxy")

    @functools.wraps(stock)
    def start_engines(opts: Any, proc_mgr: Any, proxy: Any = None) -> Any:
        if opts.get("__role") == "master" and _monitoring.requested_parts(opts) & _ALERTING_PARTS:
            from saltext.hotpath._monitoring.alert_forwarder import HotpathAlerts

            proc_mgr.add_process(HotpathAlerts, args=(opts,))
        return stock(opts, proc_mgr, proxy)

    vars(module)["start_engines"] = start_engines
