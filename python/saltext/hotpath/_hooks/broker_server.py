"""Hooks ``RequestServer`` to run the broker in ``MWorkerQueue``, and connect each ``MWorker``."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require, require_either

_PART = "request_broker"


def wrap(module: ModuleType) -> None:
    # Salt checks which module this class comes from, so we wrap its methods instead of subclassing
    # it.
    cls = module.RequestServer
    require(cls, "handle_message", "self", "stream", "payload")
    require(cls, "encode_payload", "self", "payload")
    require(cls, "_handle_signals", "self", "signum", "sigframe")
    stock_device = require_either(cls, "zmq_device", ("self",), "secrets")
    stock_post_fork = require_either(
        cls, "post_fork", ("self", "message_handler", "io_loop"), "kwargs"
    )

    if hasattr(cls, "zmq_device_pooled"):
        stock_pooled = require(cls, "zmq_device_pooled", "self", "worker_pools", "secrets")

        @functools.wraps(stock_pooled)
        def zmq_device_pooled(self: Any, worker_pools: Any, secrets: Any = None) -> Any:
            if not parts.is_on(_PART, self.opts):
                return stock_pooled(self, worker_pools, secrets)
            return _run_queue(self, worker_pools)

        cls.zmq_device_pooled = zmq_device_pooled

    @functools.wraps(stock_device)
    def zmq_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not parts.is_on(_PART, self.opts):
            return stock_device(self, *args, **kwargs)
        return _run_queue(self, None)

    @functools.wraps(stock_post_fork)
    def post_fork(self: Any, message_handler: Any, io_loop: Any, **kwargs: Any) -> Any:
        if not parts.is_on(_PART, self.opts):
            return stock_post_fork(self, message_handler, io_loop, **kwargs)
        from saltext.hotpath._broker.worker import Worker

        # A worker calls its pool "default" even when pools are off, so ignore the name then.
        given = kwargs.get("pool_name") if self.opts.get("worker_pools_enabled", True) else None
        self.message_handler = message_handler
        self.stream = Worker(self, io_loop, self.opts.get("pool_name") or given or "")
        return None

    cls.zmq_device = zmq_device
    cls.post_fork = post_fork


def _run_queue(server: Any, pools: Any) -> None:
    from saltext.hotpath._broker import queue

    queue.run(server, pools)
