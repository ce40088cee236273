"""Raises alerts, which become events on the master's event bus.

An alert is written to a spool directory as a small file, and the master's alert forwarder
(`_monitoring.alert_forwarder`) sends it. So the process that raises an alert never waits for the
bus, and may exit at once.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from saltext.hotpath._core import log_once, redact, store
from saltext.hotpath.config import Opts

TAG_PREFIX = "salt/hotpath/"


def fire(opts: Opts, tag: str, subject: str, data: Mapping[str, Any]) -> None:
    """Queue the event ``salt/hotpath/<tag>``. This never raises, and does nothing off a master.

    `subject` identifies what the alert is about, such as one remote, and is not sent. The alerts of
    one subject report its successive states. If they come too fast the forwarder skips some, but
    never the latest.
    """
    try:
        if opts.get("__role") == "master":
            alert = {"tag": tag, "subject": store.digest(subject), "time": time.time()}
            path = spool(opts) / f"{store.digest((tag, subject))}.json"
            store.write(path, {**alert, "data": redacted(data)})
    except FileNotFoundError:
        pass  # There is no spool directory, since no master with a part on has run here.
    except Exception as error:
        cause = getattr(error, "strerror", None) or repr(error)
        log_once.warning(f"Cannot raise the alert {TAG_PREFIX}{tag}: {cause}")


def spool(opts: Opts) -> Path:
    """Return the spool directory, where alerts wait for the forwarder."""
    return store.folder(opts["sock_dir"], "master") / "alerts"


def redacted(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return an alert's data with each URL in it redacted."""
    return {
        key: redact.text(value) if isinstance(value, str) else value for key, value in data.items()
    }
