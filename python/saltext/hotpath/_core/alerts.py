"""Raises alerts for the master's event bus.

An alert is left as a small file, which one process of the master sends on (see `_status.courier`).
So whoever raises it waits for no bus, and may exit at once.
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
    """Have ``salt/hotpath/<tag>`` fired with `data`. This never raises, and needs a master.

    `subject` names what the alert is about, and is not sent. The alerts of one subject are its
    states: some are skipped if they come too fast, but never the last.
    """
    try:
        if opts.get("__role") == "master":
            alert = {"tag": tag, "subject": store.digest(subject), "time": time.time()}
            path = spool(opts) / f"{store.digest((tag, subject))}.json"
            store.write(path, {**alert, "data": redacted(data)})
    except FileNotFoundError:
        pass  # No master that sends alerts has run here.
    except Exception as error:
        cause = getattr(error, "strerror", None) or repr(error)
        log_once.warning(f"Cannot raise the alert {TAG_PREFIX}{tag}: {cause}")


def spool(opts: Opts) -> Path:
    """Return the folder where alerts wait."""
    return store.folder(opts["sock_dir"], "master") / "alerts"


def redacted(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return an alert's data with each URL in it redacted."""
    return {key: redact.text(it) if isinstance(it, str) else it for key, it in data.items()}
