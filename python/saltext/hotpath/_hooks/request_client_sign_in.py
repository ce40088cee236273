"""``AsyncAuth.authenticate``: makes it safe for two sign-ins to one master to overlap.

In a failover, the old channel retries its pending requests, and so signs in to the new master at
the same time as the new channel. In Salt 3006.6 and 3007, the sign-in that finishes second reads
credentials that were never set on its object, and the minion hangs forever. Our client makes that
race more likely, because it fails a closed channel's requests at once.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks import _shape, request_client


def wrap(module: ModuleType) -> None:
    stock = _shape.require(module.AsyncAuth, "authenticate", "self", "callback")

    @functools.wraps(stock)
    def authenticate(self: Any, callback: Any = None) -> Any:
        if not hasattr(self, "_creds") and request_client.serves(self.opts):
            # These placeholders differ from any master's keys, so Salt stores the new credentials.
            self._creds = {"aes": None, "session": None}
        return stock(self, callback)

    module.AsyncAuth.authenticate = authenticate
