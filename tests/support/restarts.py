"""Clean stops of a real minion, and a service module whose services are files."""

import contextlib
import os
import signal
from pathlib import Path

from saltext.hotpath._beacons import journal

#: A service runs if the minion's root folder has a file of its name.
SERVICE_MODULE = """
import os
def status(name):
    return os.path.exists(os.path.join(__opts__["root_dir"], name))
"""


def service_module(folder):
    """Write `SERVICE_MODULE` below `folder`, and return the config that loads it."""
    (folder / "modules").mkdir(exist_ok=True)
    (folder / "modules" / "service.py").write_text(SERVICE_MODULE)
    return {"module_dirs": [str(folder)]}


def terminate(minion):
    """Stop a minion with SIGTERM to its main process, as an init system does."""
    os.kill(minion.loop_pid, signal.SIGTERM)
    minion.process.wait(90)
    minion.stop()


def journal_file(opts):
    return Path(journal.folder(opts), "journal-v1")


def is_saved(opts, text):
    """Return whether the file of a minion's journal has `text`."""
    with contextlib.suppress(FileNotFoundError):
        return text.encode() in journal_file(opts).read_bytes()
    return False
