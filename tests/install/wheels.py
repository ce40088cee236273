"""The wheels that the tests install."""

import os
import platform
import zipfile
from pathlib import Path

PROJECT = Path(__file__).parents[2]

_INFO = "saltext_neighbour-1.dist-info"
_NEIGHBOUR = {
    "saltext/neighbour/__init__.py": "",
    "saltext/neighbour/modules/__init__.py": "",
    "saltext/neighbour/modules/neighbour.py": "def greet(): return 'hello'",
    f"{_INFO}/METADATA": "Metadata-Version: 2.1\nName: saltext-neighbour\nVersion: 1",
    f"{_INFO}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
    f"{_INFO}/entry_points.txt": "[salt.loader]\nsaltext.neighbour = saltext.neighbour",
    f"{_INFO}/RECORD": "",
}


def shipped():
    """Return this architecture's wheel: that in ``WHEEL_FOLDER``, or else the release wheel."""
    folder = Path(os.environ.get("WHEEL_FOLDER", PROJECT / "dist"))
    (wheel,) = folder.glob(f"*_{platform.machine()}.whl")
    return wheel


def neighbour(folder):
    """Build the wheel of another Salt extension, whose ``neighbour.greet`` returns "hello"."""
    path = folder / "saltext_neighbour-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in _NEIGHBOUR.items():
            wheel.writestr(name, text)
    return path
