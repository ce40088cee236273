"""Filters for logs. On a busy machine, Salt may log unrelated warnings and timeouts at any time."""

import logging
import re

#: The frames of a traceback, and the name of its exception.
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):\n(?: .*\n)+([\w.]+).*", re.M)
#: The exceptions with which a request or a sign-in ends when the master is slow.
_TIMEOUTS = ("SaltReqTimeoutError", "SaltClientError", "ClientClosedError")


def warnings_of(caplog, *loggers):
    """Return the warnings and errors of the loggers whose names start with one of `loggers`."""
    records = (record for record in caplog.records if record.levelno >= logging.WARNING)
    return [record.getMessage() for record in records if record.name.startswith(loggers)]


def our_crashes(log):
    """Return the tracebacks that pass through our code, other than those of timeouts."""
    ours = (match for match in _TRACEBACK.finditer(log) if "/saltext/hotpath/" in match[0])
    return [match[0] for match in ours if not match[1].endswith(_TIMEOUTS)]
