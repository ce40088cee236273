import pytest
import salt.utils.gitfs

from tests.support.git import PROVIDERS
from tests.support.git_provider import TRANSPORT_VARIABLE, TRANSPORTS
from tests.support.git_servers import Sshd, make_key


@pytest.fixture
def sshd(scratch):
    with Sshd(scratch / "sshd") as server:
        server.key = server.allow(make_key(scratch / "key"))
        yield server


@pytest.fixture(params=TRANSPORTS, ids=lambda name: f"via {name}")
def git_transport(request, monkeypatch):
    """Run the test once on each transport, and return that transport's name."""
    monkeypatch.setenv(TRANSPORT_VARIABLE, request.param)
    return request.param


@pytest.fixture
def gitpython(monkeypatch):
    """Make GitPython the provider that stock would pick, as in Salt's packages."""
    monkeypatch.setattr(salt.utils.gitfs, "PYGIT2_VERSION", None)


@pytest.fixture(params=[name for name in PROVIDERS if name != "pygit2"])
def stock(request, monkeypatch, gitpython):
    """Run the test once for each provider of this Salt that runs git, as stock's pick."""
    if request.param == "gitcli":
        monkeypatch.setattr(salt.utils.gitfs, "GITPYTHON_VERSION", None)
    return request.param
