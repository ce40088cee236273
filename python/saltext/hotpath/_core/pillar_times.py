"""The files in which pillar compiles say where their time goes, and the words for their steps.

The ``pillar`` part writes them, and the broker and the status read them. A compile updates its file
whenever it moves to another step, so the file is right even while its process hangs, or after it
was killed. A fast compile removes its file when it ends, and a slow one renames it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from saltext.hotpath._core import procfs, store

#: A compile that takes this many seconds is shown, even if it is too fast to be logged.
SLOW_SECONDS = 1
#: How many steps of a compile are shown.
MAX_STEPS = 6
#: How many files of compiles that have ended are kept.
_MAX_ENDED = 100
_FOLDER = "pillar-times"
_RUNNING, _ENDED = "running", "ended"

#: The process in which the broker logs the slow requests, so that the compiles need not.
brokered_pid: int | None = None

#: A `Step`'s fields, with its ``seconds`` and whether it is ``running``, as the status shows them.
TimedStep = Mapping[str, Any]


class Step(NamedTuple):
    """Something that a compile spends time in. It never holds an ext_pillar's arguments."""

    #: ``sls``, ``top``, ``ext_pillar``, ``decrypt``, ``other`` or ``setup``.
    kind: str
    name: str | None = None
    file: str | None = None
    #: The ext_pillar that renders this file, as ``git`` does.
    within: str | None = None


#: A step, and its seconds without those of the steps inside it.
Spent = tuple[Step, float]


class Compile(NamedTuple):
    pid: int
    minion: str
    seconds: float
    #: A Unix time, or None while the compile runs.
    ended: float | None
    steps: list[TimedStep]


class TimesFile:
    """The file of a compile that this process is running. Each method may raise `OSError`."""

    def __init__(self, status_folder: Path, minion: str, started: float) -> None:
        pid = os.getpid()
        self._folder = _prepare(status_folder, pid)
        self._stem = f"{self._folder}/{pid}.{time.time_ns()}"
        self._head = [store.FORMAT, _identity(pid), minion, started]
        self._descriptor = os.open(f"{self._stem}.{_RUNNING}", os.O_WRONLY | os.O_CREAT, 0o600)

    def update(self, now: float, slowest: Sequence[Spent], current: Spent | None) -> None:
        """Record the step that runs from the monotonic time `now` on, or None at the end."""
        # Writing in place is one system call. The reader ignores what follows the first line.
        line = json.dumps([*self._head, now, slowest, current]) + "\n"
        os.pwrite(self._descriptor, line.encode(), 0)

    def close(self, *, keep: bool) -> None:
        os.close(self._descriptor)
        if keep:
            os.rename(f"{self._stem}.{_RUNNING}", f"{self._stem}.{_ENDED}")
            _prune(self._folder)
        else:
            os.unlink(f"{self._stem}.{_RUNNING}")


_identity = functools.cache(procfs.identity)


@functools.cache
def _prepare(status_folder: Path, _pid: int) -> Path:
    """Runs once in each process, so a new worker removes the file of the one that was killed."""
    folder = status_folder / _FOLDER
    folder.mkdir(mode=0o700, exist_ok=True)
    _prune(folder)
    return folder


class _Name(NamedTuple):
    """A file's name. Names sort by the Unix time at which their compiles began."""

    started_ns: int
    pid: int
    state: str

    def __str__(self) -> str:
        return f"{self.pid}.{self.started_ns}.{self.state}"


def _names(folder: Path, prefix: str = "") -> Iterator[_Name]:
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(prefix):
                with contextlib.suppress(ValueError):
                    pid, started_ns, state = name.split(".")
                    yield _Name(int(started_ns), int(pid), state)


def _prune(folder: Path) -> None:
    names = sorted(_names(folder))
    killed = [name for name in names if name.state == _RUNNING and not _exists(name.pid)]
    ended = {}
    for name in names:
        if name.state == _ENDED:
            with contextlib.suppress(FileNotFoundError):
                ended[name] = os.stat(f"{folder}/{name}").st_mtime_ns
    for name in (*killed, *sorted(ended, key=ended.__getitem__)[:-_MAX_ENDED]):
        (folder / str(name)).unlink(missing_ok=True)


def _exists(pid: int) -> bool:
    return procfs.is_alive(pid, procfs.identity(pid))


def _read(folder: Path, name: _Name, until: float) -> tuple[Compile, str] | None:
    """Return a compile as it was at the Unix time `until`, and the identity of its process."""
    for _ in range(3):  # A read may meet a write, and get a piece of each.
        with contextlib.suppress(OSError, ValueError, TypeError):
            line = (folder / str(name)).read_bytes().partition(b"\n")[0]
            version, identity, minion, started, updated, slowest, current = json.loads(line)
            if version != store.FORMAT:
                return None
            spent = {Step(*step): seconds for step, seconds in slowest}
            seconds, running, ended = updated - started, None, None
            if current:
                extra = max(0.0, time.monotonic() - (time.time() - until) - updated)
                running = Step(*current[0])
                seconds, spent[running] = seconds + extra, current[1] + extra
            else:
                ended = name.started_ns / 1e9 + seconds
            steps = timed_steps(spent.items(), running)
            return Compile(name.pid, minion, seconds, ended, steps), identity
    return None


def compiles(status_folder: Path) -> Iterator[Compile]:
    """Yield the compiles that are running, and the slow ones that have ended."""
    folder = status_folder / _FOLDER
    for name in _names(folder):
        if found := _read(folder, name, time.time()):
            compile_, identity = found
            if compile_.ended or procfs.is_alive(name.pid, identity):
                yield compile_


def steps_of_request(status_folder: Path, pid: int, start: float, end: float) -> list[TimedStep]:
    """Return the steps of the pillar request that the worker `pid` ran between two Unix times.

    The time outside its compile is the step ``setup``.
    """
    folder, steps, outside = status_folder / _FOLDER, [], end - start
    names = [name for name in _names(folder, f"{pid}.") if name.started_ns / 1e9 <= end]
    if names and (found := _read(folder, max(names), end)):
        compile_, _ = found
        if (compile_.ended or end) > start:
            steps, outside = compile_.steps, max(0.0, outside - compile_.seconds)
    steps += timed_steps([(Step("setup"), outside)])
    return sorted(steps, key=lambda step: -step["seconds"])[:MAX_STEPS]


def slowest(spent: Iterable[Spent]) -> list[Spent]:
    return sorted(spent, key=lambda pair: -pair[1])[:MAX_STEPS]


def timed_steps(spent: Iterable[Spent], running: Step | None = None) -> list[TimedStep]:
    return [
        {**step._asdict(), "seconds": seconds, "running": step == running}
        for step, seconds in slowest(spent)
    ]


def file_to_edit(step: TimedStep) -> str | None:
    """Return a step's file. An ext_pillar renders a copy, so give that file's path in its tree."""
    file: str | None = step.get("file")
    if not (file and step.get("within")):
        return file
    levels = len(re.split("[./]", step["name"] or "top"))
    is_index = file.endswith("/init.sls") and not re.search(r"(^|[./])init$", step["name"] or "")
    return "/".join(file.split("/")[-levels - is_index :])


def describe(step: TimedStep) -> str:
    """Return a step as a phrase, such as ``the ext_pillar 'vault'``."""
    phrase = {
        "sls": f"the SLS {step['name']!r} in {file_to_edit(step)!r}",
        "top": f"the top file {file_to_edit(step)!r}",
        "ext_pillar": f"the ext_pillar {step['name']!r}",
        "decrypt": "decrypt_pillar",
        "setup": "loading modules and caching, around the compile",
    }.get(step["kind"], "matching and merging")
    return f"{phrase} of the ext_pillar {step['within']!r}" if step["within"] else phrase


def summarize(steps: Sequence[TimedStep]) -> str:
    """Return a sentence, after a space, on the steps that matter. It is empty if there are none."""
    phrases = [
        f"{describe(step)} ({step['seconds']:.1f} s)"
        for step in steps[:3]
        if step["seconds"] >= steps[0]["seconds"] / 10
    ]
    return f" The time went to {', '.join(phrases)}." if phrases else ""
