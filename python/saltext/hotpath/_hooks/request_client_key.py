"""``salt.crypt``: has a minion parse its private key once, and not for each of its channels.

Parsing an RSA key checks it, which takes tens of milliseconds. Salt 3008 still reads the key's file
each time, and the cache goes by what it has read, so a changed key counts at once. Earlier Salts
have a cache of their own.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks import _shape, request_client

#: A process has one key, but for a proxy that hosts several minions.
_MAX_KEYS = 16


def wrap(module: ModuleType) -> None:
    key_class: Any = vars(module).get("PrivateKey")
    if key_class is None or "key_bytes" not in _shape.parameters_of(key_class.__init__):
        return
    _shape.require(key_class, "__init__", "self", "key_bytes", "passphrase")
    stock = _shape.require(module.AsyncAuth, "get_keys", "self")

    @functools.wraps(stock)
    def get_keys(self: Any) -> Any:
        # A key is built without options, so the cache starts with the first call that has them.
        if self._private_key is None and parts.is_on(request_client.PART, self.opts):
            _cache_keys(key_class)
        return stock(self)

    module.AsyncAuth.get_keys = get_keys


@functools.cache
def _cache_keys(key_class: Any) -> None:
    stock = key_class.__init__

    @functools.lru_cache(_MAX_KEYS)
    def parse(key_bytes: bytes) -> object:
        key = object.__new__(key_class)
        stock(key, key_bytes)
        return key

    @functools.wraps(stock)
    def __init__(self: Any, key_bytes: Any, passphrase: Any = None) -> None:
        if passphrase or not isinstance(key_bytes, bytes):
            stock(self, key_bytes, passphrase)
        else:
            # Only the immutable key is shared. Each object still makes its own signer.
            vars(self).update(vars(parse(key_bytes)))

    key_class.__init__ = __init__
