"""``ci/check_wheel.py`` passes the wheel that ships, and names what is wrong with others."""

import platform
import shutil
import subprocess
import zipfile

import pytest

from tests.install.wheels import PROJECT, shipped

INIT = "void PyInit__native(void) {}\n"


def check_output(wheel):
    """Return the check's error output for `wheel`, or None if the wheel passes."""
    # This `python` is the tools environment's, which make puts first on PATH.
    command = ["python", PROJECT / "ci" / "check_wheel.py", wheel]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode else None


def test_the_shipped_wheel_passes():
    assert check_output(shipped()) is None


def test_a_wheel_from_this_machines_compiler_fails_even_under_that_name(scratch):
    (debug,) = PROJECT.glob(".build/debug-wheel/*.whl")
    problems = check_output(shutil.copy(debug, scratch / shipped().name))
    assert "needs libstdc++.so.6" in problems
    assert "versions that glibc 2.17 lacks" in problems


def test_a_wheel_for_another_architecture_fails(scratch):
    other = "x86_64" if platform.machine() == "aarch64" else "aarch64"
    name = shipped().name.replace(platform.machine(), other)
    assert f"is named for {other}" in check_output(shutil.copy(shipped(), scratch / name))


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (f"{INIT} void zmq_send(void) {{}}", "exports ['PyInit__native', 'zmq_send']"),
        ("void absent(void); void PyInit__native(void) { absent(); }", "calls ['absent']"),
        ("int gettid(void); int PyInit__native(void) { return gettid(); }", "lacks: GLIBC_2.30"),
    ],
)
def test_one_wrong_symbol_fails(scratch, source, problem):
    module = scratch / "module.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", module], input=source, text=True, check=True
    )
    with zipfile.ZipFile(scratch / shipped().name, "w") as wheel:
        wheel.write(module, "saltext/hotpath/_native.abi3.so")
    _, only = check_output(wheel.filename).splitlines()
    assert problem in only
