"""Lets the batch in flight be confirmed before a minion stops, so that it does not repeat."""

from __future__ import annotations

import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from saltext.hotpath._beacons import registry

#: In seconds. Newer Salts run their loop for 5 more after the signal, and stock's beacons send
#: until the end. Ours send for this long, which leaves the last batch time for its reply.
_SENDING_AFTER_SIGNAL = 1.5

_Handler = Callable[[int, "FrameType | None"], object]


def wrap_signal_handlers(*, salt_lingers: bool) -> None:
    """Wrap Salt's handlers of the stop signals, if that has not been done."""
    if threading.current_thread() is not threading.main_thread():
        return
    ours = _stop_sending_soon if salt_lingers else _stop_when_idle
    for number in (signal.SIGTERM, signal.SIGINT):
        stock = signal.getsignal(number)
        if callable(stock) and getattr(stock, "func", None) is not ours:
            signal.signal(number, functools.partial(ours, stock))


def _stop_sending_soon(stock: _Handler, number: int, frame: FrameType | None) -> None:
    for beacons in registry.existing():
        beacons.delivery.stop_sending(after=_SENDING_AFTER_SIGNAL)
    stock(number, frame)


def _stop_when_idle(stock: _Handler, number: int, frame: FrameType | None) -> None:
    """Put off a handler that exits at once. The loop must go on, to read the master's reply."""
    for beacons in registry.existing():
        beacons.delivery.stop_sending(after=0)
    if _is_busy():
        threading.Thread(target=_signal_again, args=(number,), daemon=True).start()
    else:
        stock(number, frame)


def _is_busy() -> bool:
    return any(beacons.is_busy() for beacons in registry.existing())


def _signal_again(number: int) -> None:
    while _is_busy():
        time.sleep(0.02)
    os.kill(os.getpid(), number)
