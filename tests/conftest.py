"""Fixtures for all tests, and settings that make Salt quiet and quick under pytest."""

import atexit
import gc
import os

import pytest
import salt._logging

from tests.support.daemons import Master, Node, scratch_folder
from tests.support.events import ORDERED

# Salt's temporary log handler buffers each record, and at exit flushes them to a closed stream.
atexit.unregister(salt._logging.get_temp_handler().flush)
salt._logging.shutdown_temp_handler()

# Config that speeds up the daemons. The zfs grains are slow because they run `man`. Without the
# grains cache, a master spends half of its start-up on collecting grains again.
Node.shortcuts = {"disable_grains": ["zfs"]}
Master.shortcuts = {**Node.shortcuts, "grains_cache": True, "grains_cache_expiration": 24 * 3600}


def pytest_configure(config):
    # The summaries wrap to this width, which parallel test processes inherit from readline.
    os.environ.pop("COLUMNS", None)
    # Salt leaves GitPython's helper processes to the garbage collector. Whether they then warn
    # depends on the order in which their objects are collected.
    pipe = r"unclosed file <_io.(FileIO|Buffered\w+) name=\d+"
    for text in (r"subprocess \d+ is still running", pipe):
        config.addinivalue_line("filterwarnings", f"ignore:{text}:ResourceWarning")


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection, which then takes milliseconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _collect_garbage(request):
    """Collect garbage after each test, or its finalizers would log and warn during a later one."""
    yield
    request.node.funcargs.clear()
    gc.collect()


@pytest.fixture
def scratch():
    with scratch_folder() as folder:
        yield folder


@pytest.fixture(scope="session")
def stock_master():
    """One master with no part on, shared by the tests that neither harm nor reconfigure it."""
    with scratch_folder() as folder, Master(folder / "master", **ORDERED) as master:
        yield master
