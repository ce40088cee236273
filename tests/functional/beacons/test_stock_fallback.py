"""Stock's beacon runs if the part is off or cannot run. Each case needs its own process."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import json, os, pathlib, sys
import salt.beacons
{before}
from tests.support.beacons import SynchronousTicker
root = pathlib.Path(sys.argv[1])
config = [{{"beacon_module": {module!r}}}, {{"files": {{str(root): {{"mask": ["create"]}}}}}}]
minion = SynchronousTicker(root / "minion", {{"watch": config}}, hotpath={hotpath} and ["beacons"])
assert "hotpath_inotify.beacon" in list(minion.salt.beacons)
minion.tick()
(root / "f").touch()
assert minion.changes() == [("IN_CREATE", "f")]
threads = [comm.read_text() for comm in pathlib.Path("/proc/self/task").glob("*/comm")]
is_loaded = bool(sys.modules.get("saltext.hotpath._native"))
print(json.dumps({{"ours": "hotpath-watch\\n" in threads, "loaded": is_loaded}}))
"""

NO_NATIVE = "sys.modules['saltext.hotpath._native'] = None"
NEW_SHAPE = """
stock = salt.beacons.Beacon.process
salt.beacons.Beacon.process = lambda self, config, grains, more=None: stock(self, config, grains)
"""


@pytest.mark.parametrize(
    ("hotpath", "module", "before", "ours", "reason"),
    [
        pytest.param(True, "inotify", "", True, None, id="on"),
        pytest.param(None, "inotify", "", False, None, id="off"),
        pytest.param(True, "inotify", NEW_SHAPE, False, "(self, config, grains, more)", id="shape"),
        pytest.param(True, "inotify", NO_NATIVE, False, "native module", id="no native module"),
        pytest.param(None, "hotpath_inotify", NO_NATIVE, False, "native module", id="by name"),
    ],
)
def test_stock_runs_unless_the_part_is_on_and_able(scratch, hotpath, module, before, ours, reason):
    program = PROGRAM.format(hotpath=hotpath, module=module, before=before)
    done = subprocess.run(
        [sys.executable, "-c", program, scratch], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"ours": ours, "loaded": ours}
    warnings = [line for line in done.stderr.splitlines() if "beacons stands down" in line]
    assert [reason in line for line in warnings] == ([True] if reason else [])
