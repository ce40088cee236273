"""Reads what is appended to a file, through rotation and truncation, as ``tail -F`` does.

No file stays open between reads, so the same steps find the place again after a restart, and
neither a deleted log nor its mount is kept busy.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import stat
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

log = logging.getLogger(__name__)

_CHUNK_BYTES = 64 * 1024
#: A longer line is cut into pieces.
_MAX_LINE_BYTES = 1024 * 1024
#: How many bytes before a position identify the file's content.
_CHECKED_BYTES = 1024
#: What a rotation appends to a file's name: a number or a date. A compressed file does not match.
_ROTATION_SUFFIX = re.compile(r"[-._][0-9][-._0-9]*")


class Position(NamedTuple):
    """How far a file has been read, and how to recognize that file under another name."""

    #: 0 for a file that does not exist yet.
    inode: int
    offset: int
    #: The CRC-32 of the bytes just before `offset`.
    checksum: int
    #: The file's modification time, in nanoseconds.
    modified: int


class Tail:
    """Follows `path`, which holds lines, or else records of `record_size` bytes."""

    def __init__(self, path: str, record_size: int | None, position: Position | None) -> None:
        """With no `position`, start at the file's end."""
        self.path = path
        self._record_size = record_size
        self.position = position or self._end()
        #: The inode and size with which the file last ended in the middle of a line.
        self._unfinished: tuple[int, int] | None = None

    def _end(self) -> Position:
        try:
            with _open(self.path) as file:
                size = os.fstat(file.fileno()).st_size
                offset = size - size % (self._record_size or 1)
                return _position(file, offset, _bytes_before(file, offset))
        except FileNotFoundError:
            return Position(inode=0, offset=0, checksum=0, modified=time.time_ns())

    def chunks(self) -> Iterator[bytes]:
        """Yield the new lines or records, a few at a time. `position` is after the last yielded."""
        path = self._find() or self._after_loss()
        while True:
            with _open(path) as file:
                read = _bytes_before(file, self.position.offset)
                if zlib.crc32(read) != self.position.checksum:
                    return  # It was rotated just now. The next call finds it.
                self.position = _position(file, self.position.offset, read)
                while chunk := self._read(file):
                    read = (read + chunk)[-_CHECKED_BYTES:]
                    self.position = _position(file, self.position.offset + len(chunk), read)
                    yield chunk
                if path == self.path or not (successor := self._successor(path)):
                    return
                file.seek(self.position.offset)
                rest = b"" if self._record_size else file.read(_MAX_LINE_BYTES)
            path = self._start_of(successor)
            if rest:
                yield rest

    def _read(self, file: BinaryIO) -> bytes:
        if self.position.offset >= os.fstat(file.fileno()).st_size:
            return b""
        file.seek(self.position.offset)
        chunk = file.read(_CHUNK_BYTES)
        if self._record_size:
            return chunk[: len(chunk) - len(chunk) % self._record_size]
        if not chunk.endswith(b"\n"):
            chunk += file.readline(_MAX_LINE_BYTES)
        if whole_lines := chunk.rfind(b"\n") + 1:
            return chunk[:whole_lines]
        # The writer may be in the middle of a line. Take it as it is once it has stopped growing.
        previous, self._unfinished = self._unfinished, (self.position.inode, file.tell())
        return chunk if previous == self._unfinished or len(chunk) > _MAX_LINE_BYTES else b""

    def _find(self) -> str | None:
        """Return the path of the file that `position` is in: renamed, copied or as it was."""
        for path in self._candidates():
            with contextlib.suppress(FileNotFoundError), _open(path) as file:
                if zlib.crc32(_bytes_before(file, self.position.offset)) == self.position.checksum:
                    return path
        return None

    def _candidates(self) -> Iterator[str]:
        """Yield the files that `position` may be in, the likeliest first."""
        inode = self.position.inode
        if _inode_of(self.path) == inode:
            yield self.path
        rotated = [path for path in reversed(self._rotated()) if os.access(path, os.R_OK)]
        if self.position.offset:
            yield from (entry.path for entry in self._siblings() if _inode_of(entry.path) == inode)
            yield from (self.path, *rotated)
        else:
            # With nothing read, any content matches, and another log may have got the freed inode.
            yield from (path for path in rotated if _inode_of(path) == inode)

    def _after_loss(self) -> str:
        """Go to the start of the first file that is newer than the one that cannot be found."""
        lost = self.position
        newer = (path for path in self._rotated() if os.stat(path).st_mtime_ns > lost.modified)
        path = self._start_of(next(newer, self.path))
        if lost.inode:
            log.warning(
                "%r was truncated, or rotated with no plain copy beside it. If it was written to "
                "after it was last read, those entries are missed.",
                self.path,
            )
        return path

    def _successor(self, path: str) -> str | None:
        """Return the file that was written after the rotated file `path`, if it has content.

        Until the new file has content, the writer may still have the old one open.
        """
        rotated = self._rotated()
        later = rotated[rotated.index(path) + 1 :] if path in rotated else []
        return next((path for path in (*later, self.path) if os.stat(path).st_size), None)

    def _start_of(self, path: str) -> str:
        with _open(path) as file:
            self.position = _position(file, 0, b"")
        return path

    def _rotated(self) -> list[str]:
        """Return the plain files that rotation has made of `path`, oldest first."""
        name, found = os.path.basename(os.path.realpath(self.path)), []
        for entry in self._siblings():
            if entry.name.startswith(name) and _ROTATION_SUFFIX.fullmatch(entry.name, len(name)):
                # Of two numbered files with the same time, the higher number is the older.
                number = int(re.sub("[^0-9]", "", entry.name[len(name) :]))
                found.append((entry.stat().st_mtime_ns, -number, entry.path))
        return [path for _, _, path in sorted(found)]

    def _siblings(self) -> list[os.DirEntry[str]]:
        real = os.path.realpath(self.path)
        try:
            with os.scandir(os.path.dirname(real)) as entries:
                files = (entry for entry in entries if entry.is_file(follow_symlinks=False))
                return [entry for entry in files if entry.path != real]
        except (FileNotFoundError, PermissionError):
            return []


def _open(path: str) -> BinaryIO:
    """Open a regular file. Opening a pipe in the usual way would block the minion."""
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(f"{path!r} is not a regular file")
    return file


def _inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None


def _bytes_before(file: BinaryIO, offset: int) -> bytes:
    length = min(offset, _CHECKED_BYTES)
    return os.pread(file.fileno(), length, offset - length)


def _position(file: BinaryIO, offset: int, bytes_before: bytes) -> Position:
    status = os.fstat(file.fileno())
    return Position(status.st_ino, offset, zlib.crc32(bytes_before), status.st_mtime_ns)
