"""Finds the other Salt versions under test, whose environments lie beside the running one."""

import sys
from pathlib import Path


def bin_of(salt):
    """Return the folder with the programs of the Salt that ``ci/envs/<salt>.txt`` describes."""
    return Path(sys.prefix).with_name(salt) / "bin"
