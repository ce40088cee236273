"""``salt.payload``: checks that its functions are the ones that the codec reimplements.

This hook changes nothing. The `codec` hook replaces the functions, once the part is turned on.
"""

from __future__ import annotations

from types import ModuleType

from saltext.hotpath._hooks._shape import UnknownShapeError, require, require_either


def wrap(module: ModuleType) -> None:
    import salt.utils.msgpack

    require(module, "dumps", "msg", "use_bin_type")
    require_either(module, "loads", ("msg", "encoding", "raw"), "max_size")
    if salt.utils.msgpack.version[0] != 1:
        raise UnknownShapeError(f"msgpack is at version {salt.utils.msgpack.version}, not 1")
    limits = getattr(module, "_DEFAULT_MSGPACK_UNPACK_LIMITS", {})
    unknown = set(limits) - {"max_str_len", "max_bin_len", "max_array_len", "max_map_len"}
    if unknown:
        raise UnknownShapeError(f"salt.payload has limits that are new to us: {sorted(unknown)}")
