"""Marks the replies that are pillars without errors, which are the only ones the broker may cache.

The broker cannot tell by itself, because it sees only the encrypted reply.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks._shape import require_either


def wrap(module: ModuleType) -> None:
    cls = module.ReqServerChannel
    stock = require_either(
        cls,
        "_encrypt_private",
        ("self", "ret", "dictkey", "target", "nonce", "sign_messages"),
        "encryption_algorithm",
        "signing_algorithm",
    )

    @functools.wraps(stock)
    def _encrypt_private(self: Any, ret: Any, *args: Any, **kwargs: Any) -> Any:
        reply = stock(self, ret, *args, **kwargs)
        # With the part on, the stream is our `_broker.worker.Worker`.
        worker: Any = getattr(getattr(self, "transport", None), "stream", None)
        if hasattr(worker, "has_rendered_pillar"):
            has_no_errors = isinstance(ret, dict) and "_errors" not in ret
            # Stock's reply has a "key" only if it could encrypt the pillar for the minion.
            worker.has_rendered_pillar = (
                has_no_errors and isinstance(reply, dict) and "key" in reply
            )
        return reply

    cls._encrypt_private = _encrypt_private
