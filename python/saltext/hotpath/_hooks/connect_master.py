"""The loops in which minions, proxies and syndics try to reach a master.

Between attempts Salt waits a fixed time or not at all, so a fleet that failed together returns
together. This adds a pause that grows and is random, by holding back the error of an attempt.
It cannot come first: before 3008, a channel begins to sign in as soon as it is made.

- ``Minion.eval_master`` goes round the masters, at the start and after one is lost.
- ``AsyncPubChannel.connect`` is its try at one master. The last of a failed round pauses.
- ``Minion.connect_master`` pauses for the other failures of a start, such as the pillar's.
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

_SHORTEST_MS = 100
#: Set on an error that has had its pause.
_HELD = "hotpath_held"

#: Kept by step, id and masters, because a syndic makes a new object for each attempt.
_failures: collections.Counter[object] = collections.Counter()


class _Streak:
    """The failures in a row of one step of one minion."""

    def __init__(self, step: str, opts: config.Opts) -> None:
        masters = opts.get("master_list") or opts.get("master")
        self._names = list(map(str, masters if isinstance(masters, list) else [masters]))
        self._key = step, opts.get("id"), frozenset(self._names)
        self._opts = opts

    def end(self) -> None:
        del _failures[self._key]

    async def hold(self, error: Exception) -> None:
        """Count a failure, and pause."""
        from saltext.hotpath import _native

        _failures[self._key] += 1
        first = _seconds(self._opts, "recon_default", 1000)
        longest = max(first, _seconds(self._opts, "recon_max", 10_000))
        pause = _native.reconnect_pause(_failures[self._key], first, longest)
        log.info(
            "Waiting %.1f seconds before connecting to %s again", pause, ", ".join(self._names)
        )
        setattr(error, _HELD, True)
        sleep = asyncio.sleep if compat.runs_on_asyncio() else compat.tornado("gen").sleep
        await sleep(pause)


class _Search:
    """One call of ``eval_master``."""

    def __init__(self, opts: config.Opts) -> None:
        self.streak = _Streak("sign-in", opts)
        self.failed_tries = 0


#: By the identity of their options, which Salt hands on to each channel. salt-call has none here.
_searches: dict[int, _Search] = {}


def wrap(module: ModuleType) -> None:
    if module.__name__ == "salt.minion":
        search = ("opts", "timeout", "safe", "failed", "failback")
        _replace(module.Minion, "eval_master", search, _eval_master)
        _replace(module.Minion, "connect_master", ("failed",), _connect_master)
    else:
        _replace(module.AsyncPubChannel, "connect", (), _connect)


def _replace(owner: type, name: str, parameters: tuple[str, ...], ours: Callable[..., Any]) -> None:
    """Put `ours` in the place of a coroutine, and keep the kind: Tornado's start at once."""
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
    search = _searches[id(opts)] = _Search(opts)

    async def watch(attempt: Awaitable[Any]) -> Any:
        try:
            found = await attempt
        finally:
            _searches.pop(id(opts), None)
        search.streak.end()
        return found

    return watch(stock(self, opts, *args, **kwargs))


def _connect(stock: Any, self: Any) -> Any:
    search = _searches.get(id(self.opts))
    if search is None:
        return stock(self)

    async def watch(attempt: Awaitable[Any]) -> Any:
        try:
            return await attempt
        except Exception as error:
            search.failed_tries += 1
            # Salt lists there those of several masters whose names it could resolve.
            masters = len(self.opts.get("master_uri_list") or ()) or 1
            if search.failed_tries % masters == 0:
                await search.streak.hold(error)
            raise

    return watch(stock(self))


def _connect_master(stock: Any, self: Any, failed: bool = False) -> Any:
    if not request_client.serves(self.opts):
        return stock(self, failed)
    streak = _Streak("start", self.opts)

    async def watch(attempt: Awaitable[Any]) -> Any:
        try:
            result = await attempt
        except Exception as error:
            if not hasattr(error, _HELD):
                await streak.hold(error)
            raise
        streak.end()
        return result

    return watch(stock(self, failed))


def _seconds(opts: config.Opts, key: str, default_ms: int) -> float:
    value = opts.get(key)
    milliseconds = value if isinstance(value, (int, float)) else default_ms
    return max(_SHORTEST_MS, milliseconds) / 1000
