"""Fixtures for the tests that install the package as an operator would."""

import pytest

from tests.install.onedir import Onedir
from tests.support.daemons import scratch_folder


@pytest.fixture(scope="session")
def _onedirs():
    with scratch_folder() as folder:
        folder.chmod(0o755)
        yield folder, {}


@pytest.fixture
def onedir_of(_onedirs, monkeypatch):
    """Return a function that gives a Salt version's shared `Onedir`, with its extras emptied."""
    folder, built = _onedirs
    # Daemons inherit the working directory, and their user may have no access to the checkout.
    monkeypatch.chdir(folder)

    def fresh(salt):
        if salt not in built:
            built[salt] = Onedir(folder / salt, salt)
        built[salt].empty_extras()
        return built[salt]

    return fresh
