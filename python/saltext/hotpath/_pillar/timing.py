"""Measures where a pillar compile spends its time, and logs that if the compile is slow."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import time
from collections.abc import Iterator

from saltext.hotpath import config
from saltext.hotpath._core import daemon, pillar_times
from saltext.hotpath._core.log_limit import LogLimit
from saltext.hotpath._core.pillar_times import Spent, Step

log = logging.getLogger(__name__)

#: The steps are ranked again only after this many seconds, so that a step's cost does not grow
#: with the number of steps.
_RANKING_INTERVAL = 0.25
#: A minion's id is also a file name, so a real one is no longer.
_MAX_ID_LENGTH = 255

_current: contextvars.ContextVar[Timer | None] = contextvars.ContextVar("timer", default=None)
_log_limit = LogLimit()


class Timer:
    """The clock of one compile. Each moment counts for the innermost step alone."""

    def __init__(self, minion: str) -> None:
        self.pid = os.getpid()
        self._minion = minion
        self._started = self._since = self._ranked_at = time.monotonic()
        self._step = Step("other")
        self._spent: dict[Step, float] = {}
        self._slowest: list[Spent] = []
        self._file = None
        if daemon.current and daemon.current.folder:
            with daemon.logging_errors():
                self._file = pillar_times.TimesFile(daemon.current.folder, minion, self._started)
        self._switch_to(self._step)

    @contextlib.contextmanager
    def step(self, kind: str, name: str | None = None, file: str | None = None) -> Iterator[None]:
        outer = self._step
        within = outer.name if outer.kind == "ext_pillar" else outer.within
        self._switch_to(Step(kind, name, file, within))
        try:
            yield
        finally:
            self._switch_to(outer)

    def finish(self, opts: config.Opts) -> None:
        now = self._charge()
        seconds = now - self._started
        is_logged = 0 < config.SLOW_REQUEST_SECONDS.read(opts) <= seconds
        is_kept = is_logged or seconds >= pillar_times.SLOW_SECONDS
        if self._file:
            with daemon.logging_errors():
                try:
                    if is_kept:
                        self._file.update(now, pillar_times.slowest(self._spent.items()), None)
                finally:
                    self._file.close(keep=is_kept)
        if is_logged and self.pid != pillar_times.brokered_pid:
            self._log(now, seconds)

    def _charge(self) -> float:
        now = time.monotonic()
        self._spent[self._step] = self._spent.get(self._step, 0) + now - self._since
        self._since = now
        return now

    def _switch_to(self, step: Step) -> None:
        now = self._charge()
        self._step = step
        if now - self._ranked_at >= _RANKING_INTERVAL:
            self._ranked_at, self._slowest = now, pillar_times.slowest(self._spent.items())
        if self._file:
            with daemon.logging_errors():
                self._file.update(now, self._slowest, (step, self._spent.get(step, 0)))

    def _log(self, now: float, seconds: float) -> None:
        if _log_limit.admits(self._minion, now):
            held_back, _log_limit.suppressed = _log_limit.suppressed, 0
            log.warning(
                "Slow request: _pillar of the minion %r took %.1f s to compile.%s%s",
                self._minion,
                seconds,
                pillar_times.summarize(pillar_times.timed_steps(self._spent.items())),
                f" {held_back} slow compiles before it were not logged." if held_back else "",
            )


def current() -> Timer | None:
    """Return the timer of the compile that this thread is in. A forked child is in none."""
    timer = _current.get()
    return timer if timer and timer.pid == os.getpid() else None


@contextlib.contextmanager
def compiling(opts: config.Opts, minion: object) -> Iterator[None]:
    timer = Timer(str(minion)[:_MAX_ID_LENGTH])
    token = _current.set(timer)
    try:
        yield
    finally:
        _current.reset(token)
        timer.finish(opts)
