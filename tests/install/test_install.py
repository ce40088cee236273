"""Installs the package from the wheel, the sdist and a git URL, outside the checkout.

The last two compile it, so these tests run on one Salt version only.
"""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.install.wheels import PROJECT, neighbour, shipped
from tests.support.daemons import Minion
from tests.support.git import git

ENV = {
    **os.environ,
    # Hide the copy of the package that the other tests use.
    "PYTHONPATH": "",
    # With this profile, a build from source reuses what `make debug` left in CARGO_TARGET_DIR.
    "MATURIN_PEP517_ARGS": "--profile=dev",
}

pytestmark = pytest.mark.timeout(1800)


def sdist(scratch):
    subprocess.run(["maturin", "sdist", "--out", scratch], cwd=PROJECT, check=True)
    (built,) = scratch.glob("*.tar.gz")
    return built


def git_url(scratch):
    """Return the URL of a new repository with the project's files, uncommitted changes included."""
    clone = scratch / "clone"
    for name in git(PROJECT, "ls-files", "-co", "--exclude-standard").splitlines():
        if (PROJECT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, clone / name)
    for command in (["init"], ["add", "."], ["commit", "--message", "The project"]):
        git(clone, *command)
    return f"git+{clone.as_uri()}"


class Environment:
    """A new venv that can import this Salt. Each install also brings another Salt extension."""

    def __init__(self, root, place):
        self.root = root
        subprocess.run([sys.executable, "-m", "venv", root / "venv"], env=ENV, check=True)
        self.python = root / "venv" / "bin" / "python"
        (packages,) = root.glob("venv/lib/*/site-packages")
        (packages / "salt.pth").write_text(sysconfig.get_path("purelib"))
        self.folder = packages if place == "venv" else root / "extras"
        self._options = [] if place == "venv" else ["--target", self.folder]
        self._neighbour = neighbour(root)

    def install(self, source, **env):
        # Install both at once: unlike salt-pip, pip adds nothing to an existing saltext folder.
        pip = [self.python, "-m", "pip", "install", "--no-cache-dir", *self._options]
        subprocess.run(
            [*pip, self._neighbour, source], cwd=self.root, env={**ENV, **env}, check=True
        )

    def assert_both_work(self):
        minion = Minion(self.root / "minion", hotpath=True)
        program = "import salt.client, sys; caller = salt.client.Caller(sys.argv[1]); " + (
            "parts = caller.cmd('hotpath.status')['parts']; "
            "print(caller.cmd('neighbour.greet'), parts['beacons']['state'])"
        )
        output = subprocess.check_output(
            [self.python, "-c", program, minion.conf / "minion"],
            cwd=self.root,
            env={**ENV, "PYTHONPATH": str(self.folder)},
            text=True,
        )
        assert output == "hello on\n"
        (notices,) = self.folder.glob("saltext_hotpath-*/licenses/THIRD-PARTY-NOTICES.txt")
        assert "libzmq" in notices.read_text()
        assert not (self.folder / "saltext" / "__init__.py").exists()
        assert not (self.folder / "salt").exists()


def test_the_wheel(scratch):
    environment = Environment(scratch, "venv")
    environment.install(shipped())
    environment.assert_both_work()


def test_the_sdist(scratch):
    environment = Environment(scratch, "venv")
    environment.install(sdist(scratch))
    environment.assert_both_work()


def test_a_git_url_with_the_builders_own_flags(scratch):
    environment = Environment(scratch, "extras")
    environment.install(git_url(scratch), CXXFLAGS="-O0")
    environment.assert_both_work()
    # libzmq calls this only if it was built with our feature macros.
    (native,) = environment.folder.glob("saltext/hotpath/_native*.so")
    assert b"if_nametoindex" in native.read_bytes()
