"""Runs a test of a Salt fault with hotpath on and, as a control, on stock Salt 3006.6."""

import pytest

from tests.support.requests import IS_3006_6

_CASES = {"hotpath": True, "stock": False} if IS_3006_6 else {"hotpath": True}

#: The stock case proves that the test can fail. It runs none of our code, so it is enough to run it
#: on 3006.6, the one version that has every fault.
with_and_without_the_fault = pytest.mark.parametrize("hotpath", _CASES.values(), ids=list(_CASES))
