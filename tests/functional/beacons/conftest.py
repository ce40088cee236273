import contextlib

import pytest

from tests.support.beacons import PatientTicker


@pytest.fixture
def watched(scratch):
    folder = scratch / "watched"
    folder.mkdir()
    return folder


@pytest.fixture
def ticker(scratch):
    """Makes a `PatientTicker`, with the ``beacons`` part on unless the test says otherwise."""
    with contextlib.ExitStack() as stack:
        made = []

        def make(beacons, **config):
            config.setdefault("hotpath", ["beacons"])
            made.append(PatientTicker(scratch / f"minion{len(made)}", beacons, **config))
            return stack.enter_context(made[-1])

        yield make
