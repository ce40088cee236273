"""Fixtures for the beacon tests: a folder to watch, and Salt's beacon loop without a minion."""

import contextlib

import pytest

from tests.support.beacons import SynchronousTicker


@pytest.fixture
def watched(scratch):
    folder = scratch / "watched"
    folder.mkdir()
    return folder


@pytest.fixture
def ticker(scratch):
    """Makes a `SynchronousTicker`, with the ``beacons`` part on unless the test says otherwise."""
    with contextlib.ExitStack() as stack:
        made = []

        def make(beacons, **config):
            config.setdefault("hotpath", ["beacons"])
            made.append(SynchronousTicker(scratch / f"minion{len(made)}", beacons, **config))
            return stack.enter_context(made[-1])

        yield make
