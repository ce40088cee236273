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
    """Return a Salt's install, which all tests share, with nothing in its extras folder."""
    folder, built = _onedirs
    # Daemons inherit this, and their user may not be allowed into the checkout.
    monkeypatch.chdir(folder)

    def fresh(salt):
        if salt not in built:
            built[salt] = Onedir(folder / salt, salt)
        built[salt].empty_extras()
        return built[salt]

    return fresh
