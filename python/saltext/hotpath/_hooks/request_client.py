"""``salt.transport.request_client``: the factory that gives each request channel its client."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._core import parts
from saltext.hotpath._hooks import _shape

PART = "request_client"


def wrap(module: ModuleType) -> None:
    stock = _shape.require(module, "request_client", "opts", "io_loop")

    @functools.wraps(stock)
    def request_client(opts: config.Opts, io_loop: Any) -> Any:
        if not serves(opts):
            return stock(opts, io_loop)
        from saltext.hotpath import _request_client

        return _request_client.create(opts, io_loop)

    for owner in (module, module.base):
        vars(owner)["request_client"] = request_client


def serves(opts: config.Opts) -> bool:
    """Return whether requests made with `opts` go through our client."""
    if PART not in config.choice(opts).parts or _transport(opts) != "zeromq":
        return False
    # The import runs the `request_client_zeromq` hook, whose checks can make the part stand down.
    importlib.import_module("salt.transport.zeromq")
    return parts.can_run(PART, opts)


def _transport(opts: config.Opts) -> object:
    if "transport" in opts:
        return opts["transport"]
    return opts.get("pillar", {}).get("master", {}).get("transport", "zeromq")
