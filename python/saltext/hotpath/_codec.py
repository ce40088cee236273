"""Wraps the native codec in the signatures of ``salt.payload.dumps`` and ``loads``.

Each wrapper falls back to Salt's own function for whatever the native codec does not handle.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from types import ModuleType
from typing import Any

from saltext.hotpath._native import decode_payload, encode_payload, is_complete_payload

#: For a message of this many bytes, garbage collection while decoding costs more than pausing it.
_MIN_SIZE_TO_PAUSE_GC = 4096

#: The header of a one-item list, with the item missing.
_TRUNCATED_MESSAGE = b"\x91"


def faster_dumps(payload: ModuleType) -> Callable[..., Any]:
    """Return a replacement for the ``dumps`` of the module ``salt.payload``."""
    stock = payload.dumps

    @functools.wraps(stock)
    def dumps(msg: Any, use_bin_type: Any = False) -> Any:
        if use_bin_type is False or use_bin_type is True:
            packed = encode_payload(msg, use_bin_type)
            if packed is not NotImplemented:
                return packed
        return stock(msg, use_bin_type)

    return dumps


def faster_loads(payload: ModuleType) -> Callable[..., Any]:
    """Return a replacement for the ``loads`` of the module ``salt.payload``."""
    stock = payload.loads
    module_globals = vars(payload)
    has_max_size = "_DEFAULT_MAX_PAYLOAD_SIZE" in module_globals

    @functools.wraps(stock)
    def loads(msg: Any, encoding: Any = None, raw: Any = False, *args: Any, **kwargs: Any) -> Any:
        max_size = module_globals.get("_DEFAULT_MAX_PAYLOAD_SIZE")
        if args or kwargs:
            if not has_max_size or len(args) + len(kwargs) > 1 or set(kwargs) - {"max_size"}:
                return stock(msg, encoding, raw, *args, **kwargs)
            (given,) = args or kwargs.values()
            max_size = max_size if given is None else given
        if type(msg) is not bytes or (max_size and len(msg) > max_size):
            return stock(msg, encoding, raw, *args, **kwargs)

        limits = module_globals.get("_DEFAULT_MSGPACK_UNPACK_LIMITS")
        pause_gc = len(msg) >= _MIN_SIZE_TO_PAUSE_GC and gc.isenabled()
        try:
            if pause_gc:
                gc.disable()
            value = decode_payload(msg, encoding is not None, bool(raw), limits)
        finally:
            if pause_gc:
                gc.enable()
        if value is not NotImplemented:
            return value
        # msgpack would allocate memory for the lengths that a truncated message claims before it
        # fails. A tiny truncated message gets the same exception from Salt without that cost.
        if not is_complete_payload(msg):
            msg = _TRUNCATED_MESSAGE
        return stock(msg, encoding, raw, *args, **kwargs)

    return loads
