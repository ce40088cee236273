"""Lists the git remotes and reads their health, whichever provider serves them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._git import health
from saltext.hotpath._git.health import RemoteHealth
from saltext.hotpath._monitoring import stock_remotes


def listing(opts: config.Opts) -> dict[str, list[Any]]:
    """List the configured remotes without their secrets, under their keys in ``daemon.json``.

    A daemon stores this when it starts, since its config may be edited while it runs.
    """
    return {"remotes": health.configured(opts), "stock_remotes": stock_remotes.configured(opts)}


def describe(opts: config.Opts, listed: Mapping[str, Any]) -> list[RemoteHealth]:
    """Read the health of each remote in a `listing`, or in a daemon's summary that holds one."""
    return [
        *health.describe(opts, listed.get("remotes", ())),
        *stock_remotes.describe(opts, listed.get("stock_remotes", ())),
    ]
