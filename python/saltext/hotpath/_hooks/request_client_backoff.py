"""Adds exponential back-off with jitter to the loops in which a minion tries to reach a master.

Proxies and syndics use the same loops. Between attempts Salt waits a fixed time or not at all, so
minions that failed together retry together. The delay is added after a failed attempt, before its
exception propagates. It cannot come before an attempt: until Salt 3008, a channel starts to sign in
as soon as it is constructed.

- ``Minion.eval_master`` tries each master in turn, at start-up and after a master is lost.
- ``AsyncPubChannel.connect`` is one attempt at one master. The delay follows the last attempt of a
  round in which every master failed.
- ``Minion.connect_master`` is delayed after any other failure at start-up, such as the pillar's.
"""

from __future__ import annotations

import asyncio
import collections
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._core import compat
from saltext.hotpath._hooks import _shape, request_client

log = logging.getLogger(__name__)

_MIN_DELAY_MS = 100
#: Set on an exception that has already been delayed, so that an outer loop does not delay it again.
_DELAYED_ATTRIBUTE = "hotpath_delayed"

#: Consecutive failures by step, minion id and masters. They cannot be stored on the minion object,
#: because a syndic creates a new one for each attempt.
_failures: collections.Counter[object] = collections.Counter()


class _Backoff:
    """The back-off state of one step (sign-in or start-up) of one minion."""

    def __init__(self, step: str, opts: config.Opts) -> None:
        masters = opts.get("master_list") or opts.get("master")
        self._masters = list(map(str, masters if isinstance(masters, list) else [masters]))
        self._key = step, opts.get("id"), frozenset(self._masters)
        self._opts = opts

    def reset(self) -> None:
        del _failures[self._key]

    async def wait_after(self, error: Exception) -> None:
        """Count a failure, and sleep for the resulting delay."""
        from saltext.hotpath import _native

        _failures[self._key] += 1
        initial = _seconds(self._opts, "recon_default", 1000)
        maximum = max(initial, _seconds(self._opts, "recon_max", 10_000))
        delay = _native.reconnect_delay(_failures[self._key], initial, maximum)
        log.info(
            "Waiting %.1f seconds before connecting to %s again", delay, ", ".join(self._masters)
        )
        setattr(error, _DELAYED_ATTRIBUTE, True)
        sleep = asyncio.sleep if compat.runs_on_asyncio() else compat.tornado("gen").sleep
        await sleep(delay)


class _MasterSearch:
    """The state of one running call of ``eval_master``."""

    def __init__(self, opts: config.Opts) -> None:
        self.backoff = _Backoff("sign-in", opts)
        self.failed_attempts = 0


#: Running searches, by the `id` of their options, which Salt passes on to each channel. salt-call's
#: minion class is not hooked, so it has no entry and no delay.
_searches: dict[int, _MasterSearch] = {}


def wrap(module: ModuleType) -> None:
    if module.__name__ == "salt.minion":
        parameters = ("opts", "timeout", "safe", "failed", "failback")
        _replace(module.Minion, "eval_master", parameters, _eval_master)
        _replace(module.Minion, "connect_master", ("failed",), _connect_master)
    else:
        _replace(module.AsyncPubChannel, "connect", (), _connect)


def _replace(owner: type, name: str, parameters: tuple[str, ...], ours: Callable[..., Any]) -> None:
    """Replace the coroutine `owner.name` with `ours`, which gets the stock function first.

    The replacement is of the same kind as the original, because a Tornado coroutine starts when it
    is called and a native one only when it is awaited.
    """
    stock = _shape.require(owner, name, "self", *parameters)

    async def native_coroutine(*args: Any, **kwargs: Any) -> Any:
        return await ours(stock, *args, **kwargs)

    def tornado_coroutine(*args: Any, **kwargs: Any) -> Any:
        return compat.tornado("gen").convert_yielded(ours(stock, *args, **kwargs))

    wrapper = native_coroutine if inspect.iscoroutinefunction(stock) else tornado_coroutine
    setattr(owner, name, functools.wraps(stock)(wrapper))


def _eval_master(stock: Any, self: Any, opts: config.Opts, *args: Any, **kwargs: Any) -> Any:
    if not request_client.serves(opts):
        return stock(self, opts, *args, **kwargs)
    search = _searches[id(opts)] = _MasterSearch(opts)

    async def observe(attempt: Awaitable[Any]) -> Any:
        try:
            result = await attempt
        finally:
            _searches.pop(id(opts), None)
        search.backoff.reset()
        return result

    return observe(stock(self, opts, *args, **kwargs))


def _connect(stock: Any, self: Any) -> Any:
    search = _searches.get(id(self.opts))
    if search is None:
        return stock(self)

    async def observe(attempt: Awaitable[Any]) -> Any:
        try:
            return await attempt
        except Exception as error:
            search.failed_attempts += 1
            # With several masters, master_uri_list has those whose names Salt could resolve.
            master_count = len(self.opts.get("master_uri_list") or ()) or 1
            if search.failed_attempts % master_count == 0:
                await search.backoff.wait_after(error)
            raise

    return observe(stock(self))


def _connect_master(stock: Any, self: Any, failed: bool = False) -> Any:
    if not request_client.serves(self.opts):
        return stock(self, failed)
    backoff = _Backoff("start", self.opts)

    async def observe(attempt: Awaitable[Any]) -> Any:
        try:
            result = await attempt
        except Exception as error:
            if not hasattr(error, _DELAYED_ATTRIBUTE):
                await backoff.wait_after(error)
            raise
        backoff.reset()
        return result

    return observe(stock(self, failed))


def _seconds(opts: config.Opts, key: str, default_ms: int) -> float:
    value = opts.get(key)
    milliseconds = value if isinstance(value, (int, float)) else default_ms
    return max(_MIN_DELAY_MS, milliseconds) / 1000
