"""``ci/check_wheel.py`` passes the wheel that ships, and names what is wrong with others."""

import platform
import shutil
import subprocess
import zipfile

import pytest

from tests.install.wheels import PROJECT, shipped

INIT = "void PyInit__native(void) {}\n"


def verdict(wheel):
    """Return what the check says of a wheel that fails it, or None."""
    # `python` is that of the tools, which make puts first on the path.
    command = ["python", PROJECT / "ci" / "check_wheel.py", wheel]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode else None


def test_the_shipped_wheel_passes():
    assert verdict(shipped()) is None


def test_a_wheel_from_this_machines_compiler_fails_even_under_that_name(scratch):
    (debug,) = PROJECT.glob(".build/debug-wheel/*.whl")
    faults = verdict(shutil.copy(debug, scratch / shipped().name))
    assert "needs libstdc++.so.6" in faults
    assert "versions that glibc 2.17 lacks" in faults


def test_a_wheel_for_another_architecture_fails(scratch):
    other = "x86_64" if platform.machine() == "aarch64" else "aarch64"
    name = shipped().name.replace(platform.machine(), other)
    assert f"is named for {other}" in verdict(shutil.copy(shipped(), scratch / name))


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (f"{INIT} void zmq_send(void) {{}}", "exports ['PyInit__native', 'zmq_send']"),
        ("void absent(void); void PyInit__native(void) { absent(); }", "calls ['absent']"),
        ("int gettid(void); int PyInit__native(void) { return gettid(); }", "lacks: GLIBC_2.30"),
    ],
)
def test_one_wrong_symbol_fails(scratch, source, fault):
    module = scratch / "module.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", module], input=source, text=True, check=True
    )
    with zipfile.ZipFile(scratch / shipped().name, "w") as wheel:
        wheel.write(module, "saltext/hotpath/_native.abi3.so")
    _, only = verdict(wheel.filename).splitlines()
    assert fault in only
