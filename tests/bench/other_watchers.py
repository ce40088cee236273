"""Well-known file watchers, measured for comparison with the inotify beacon."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.waiting import wait_for

WATCHFILES = """
import sys, time
from watchfiles._rust_notify import RustNotify

before = time.process_time()
watcher = RustNotify([sys.argv[1]], False, False, 0, True, False)
print(f"Watches established. Start-up took {before}", flush=True)
while True:
    changes = watcher.watch(1600, 50, 0, None)
    print("".join(f"{path}\\n" for _, path in changes), end="", flush=True)
"""


class Watcher:
    """Runs a command that prints when its watches are set up, and then a line for each new file."""

    def __init__(self, *command):
        self._command = command

    def __enter__(self):
        # A pipe would fill while the files are made, and stall the watcher.
        self._output = tempfile.NamedTemporaryFile("w")
        self._process = subprocess.Popen(self._command, stdout=self._output, stderr=self._output)
        wait_for(lambda: "Watches established." in self._printed(), "the watches")
        start_up = self._printed().partition("Start-up took ")[2]
        self.cpu_to_watch = self.cpu_seconds() - float(start_up or 0)
        self._lines = self._printed().count("\n")
        return self

    def __exit__(self, *_):
        with self._output, self._process:
            self._process.kill()

    def _printed(self):
        return Path(self._output.name).read_text()

    def expect(self, events):
        self._lines += events
        wait_for(lambda: self._printed().count("\n") == self._lines, "every event")

    def cpu_seconds(self):
        """Return the CPU time of all the command's threads, more precisely than `psutil` does."""
        stats = Path(f"/proc/{self._process.pid}/task").glob("*/schedstat")
        return sum(int(stat.read_text().split()[0]) for stat in stats) / 1e9


WATCHERS = {
    "inotifywait": lambda tree: Watcher("inotifywait", "-mr", "-e", "create", tree),
    "watchfiles": lambda tree: Watcher(sys.executable, "-c", WATCHFILES, tree),
}
