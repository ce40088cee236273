"""Reads the file for Salt's ``log``, ``wtmp`` and ``btmp`` beacons, which still parse and filter.

Left to themselves they keep only an offset, in memory. They miss the first entries of an empty
file, and all entries after a rotation or during a restart. Here a `Tail` reads the file, and the
beacon's private module is given each piece in place of the file that it opens.
"""

from __future__ import annotations

import copy
import io
import logging
from typing import Any

from saltext.hotpath._beacons.base import Event, merged
from saltext.hotpath._beacons.private_module import PrivateModule
from saltext.hotpath._beacons.tail import Position, Tail

log = logging.getLogger(__name__)

#: One call stops after this many events or bytes, so that a long backlog does not block the minion.
_MAX_EVENTS = 2000
_MAX_BYTES = 8 * 1024 * 1024
#: The first item of a stored position.
_FORMAT = 1


class LogReader:
    """Runs one of those beacons on what its file has gained."""

    def __init__(self, module: PrivateModule, path: str, stored: Any) -> None:
        """`stored` is an earlier result of `stored`. It applies if it is for the same file."""
        self._module = module
        self._record_size: int | None = module.globals.get("SIZE")
        self._piece = b""
        #: The last call has left entries unread.
        self.is_behind = False
        position = None
        if isinstance(stored, list) and stored[:2] == [_FORMAT, path]:
            position = Position(*stored[2])
            module.context.update(stored[3])
        self._tail = Tail(path, self._record_size, position)
        salt = module.globals["salt"]
        files = _Overlay(salt.utils.files, fopen=self._open_piece)
        module.globals["salt"] = _Overlay(salt, utils=_Overlay(salt.utils, files=files))

    @staticmethod
    def path_of(module: PrivateModule, config: list[Any]) -> str | None:
        """Return the file that `module` reads, or None if it is not one of those beacons."""
        paths = {
            "log_beacon": merged(config).get("file"),
            "wtmp": module.globals.get("WTMP"),
            "btmp": module.globals.get("BTMP"),
        }
        path = paths.get(module.stock_name or "")
        # A later Salt that opens the file in another way is left to read it by itself.
        is_known = path and {"fopen", "LOC_KEY"} <= {*module.functions["beacon"].__code__.co_names}
        return path if is_known and isinstance(path, str) else None

    def stored(self) -> list[Any]:
        """Return what must outlive a restart. For ``wtmp``, the context has who is logged in."""
        context = {**self._module.context}
        context.pop(self._module.globals["LOC_KEY"], None)
        return [_FORMAT, self._tail.path, list(self._tail.position), context]

    def poll(self, config: list[Any]) -> list[Event]:
        """Return the events of the new entries. Raise only if that loses no event."""
        events: list[Event] = []
        size, errors, self.is_behind = 0, [], False
        try:
            for chunk in self._tail.chunks():
                # Records go one by one, since a name that is not UTF-8 makes the beacon raise.
                step = self._record_size or len(chunk)
                for start in range(0, len(chunk), step):
                    try:
                        events += self._parse(chunk[start : start + step], config)
                    except Exception as error:
                        errors.append(error)
                size += len(chunk)
                if len(events) >= _MAX_EVENTS or size >= _MAX_BYTES:
                    self.is_behind = True
                    break
        except OSError:
            if not size:
                raise
        if errors and not events:
            raise errors[0]
        if errors:
            log.error("%d entries of %r are skipped: %s", len(errors), self._tail.path, errors[0])
        # With nothing new, the ``log`` beacon still reports a bad regex.
        return events if size else self._parse(b"", config)

    def _parse(self, piece: bytes, config: list[Any]) -> list[Event]:
        # To the beacon an offset of 0 means "skip to the end", so each piece follows one filler.
        self._piece, self._module.context[self._module.globals["LOC_KEY"]] = b"\n" + piece, 1
        try:
            return list(self._module.call("beacon", copy.deepcopy(config)))
        finally:
            self._piece = b""

    def _open_piece(self, _path: str, mode: str) -> io.IOBase:
        if "b" in mode:
            return io.BytesIO(self._piece)
        return io.StringIO(self._piece.decode(errors="backslashreplace"))


class _Overlay:
    """A module with some attributes replaced, for one importer alone."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
