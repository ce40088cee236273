"""Properties of the native module as a whole."""

import re
import subprocess

import pytest

from saltext.hotpath import _native


def test_a_panic_is_an_exception_that_salt_catches():
    with pytest.raises(RuntimeError, match="on purpose"):
        _native._panic("on purpose")


def test_the_c_libraries_are_linked_in():
    assert sorted(_native.library_versions()) == ["libgit2", "libssh2", "libzmq", "openssl"]
    needed = subprocess.check_output(["ldd", _native.__file__], text=True)
    assert "libc.so" in needed
    assert not re.search(r"lib(git2|ssh2|ssl|crypto|zmq|z)\.so", needed)


def test_the_module_imports_no_function_that_changes_the_environment():
    """A change would race with threads that read it, and Salt's subprocesses would inherit it."""
    listing = subprocess.check_output(["nm", "--dynamic", _native.__file__], text=True)
    imported = set(re.findall(r" U (\w+)", listing))
    assert "getenv" in imported
    assert not imported & {"setenv", "unsetenv", "putenv", "clearenv"}
