import pytest

from tests.support.git_provider import TRANSPORT_VARIABLE, TRANSPORTS


@pytest.fixture(params=TRANSPORTS, ids=lambda name: f"via {name}")
def git_transport(request, monkeypatch):
    """Run the test once on each transport, and return that transport's name."""
    monkeypatch.setenv(TRANSPORT_VARIABLE, request.param)
    return request.param
