"""Builds an install of Salt that is laid out like Salt's onedir packages.

It has its own Python with relenv's runtime, and the ``.pth`` file and the pip version that Salt's
sdist names. Like the packages, it has GitPython, and neither pygit2 nor pyinotify. It is
self-contained, so a user with no access to the checkout or to our Pythons can run it.
"""

import ast
import configparser
import fnmatch
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.daemons import Master
from tests.support.salts import bin_of

#: Stands in for the user ``salt`` that the packages create.
USER = pwd.getpwnam("nobody")
#: The oldest Salt under test, and the newest, which runs these tests.
OLDEST, NEWEST = "3006.6", Path(sys.prefix).name

_NOT_IN_THE_PACKAGES = ("*pygit2*", "*pyinotify*", "*asyncore*", "*pytest*", "*virtualenv*")
_PROGRAM = "#!{python}\nimport {module}\nif __name__ == '__main__': {module}.{function}()\n"


class Onedir:
    def __init__(self, root, salt):
        assert os.geteuid() == 0, "Run this as root, or under: unshare --map-auto --map-root-user"
        self.root = root
        self.salt = salt
        (source,) = bin_of(salt).parent.glob("lib/python3.*/site-packages")
        name = source.parent.name
        self.python = root / "bin" / name
        self.extras = root / name.replace("python", "extras-")
        packages = root / "lib" / name / "site-packages"
        # Drop PYTHONPATH and the like, which name the other tests' package and bytecode cache.
        self.env = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
        self.env["RELENV_DATA"] = str(root / "relenv-data")
        # salt-pip reads the minion's config. Keep it away from this machine's /etc/salt.
        self.env["SALT_CONFIG_DIR"] = str(root)
        self.env["PATH"] = f"{root}:{os.environ['PATH']}"

        self._copy_python((bin_of(salt) / "python").resolve(), name)
        _copy_tree(source, packages, _NOT_IN_THE_PACKAGES)
        (info,) = packages.glob("salt-*.dist-info")
        self._add_relenv_and_pip(packages, _sdist(info.stem.removeprefix("salt-")))
        self._add_programs(info)
        # The packages make that user the owner of their folder, so it can cache bytecode there.
        for folder, _, _ in os.walk(root):
            os.chown(folder, USER.pw_uid, USER.pw_gid)
            os.chmod(folder, 0o755)

    def _copy_python(self, program, name):
        libraries = program.parents[1] / "lib"
        _copy_file(program, self.python)
        _copy_tree(libraries / name, self.root / "lib" / name, ("site-packages", "test", "EXTERN*"))
        for library in (*libraries.glob("*.so*"), *libraries.glob("ossl-modules/*")):
            if library.is_file():
                _copy_file(library, self.root / "lib" / library.relative_to(libraries))
        if not (self.root / "lib" / "libcrypto.so").exists():
            # This Python uses the system's OpenSSL. The variable stops relenv looking for its own.
            self.env["OPENSSL_MODULES"] = ""

    def _add_relenv_and_pip(self, packages, sdist):
        # The RPM spec's changelog names the relenv versions. A mirror may lack the newest one.
        changes = (sdist / "pkg" / "rpm" / "salt.spec").read_text()
        relenvs = re.findall(r"(?i)relenv (?:to )?(0)\.(\d+)\.(\d+)", changes)
        relenv = ".".join(max(relenvs, key=lambda version: [*map(int, version)]))
        constraints = (sdist / "requirements" / "constraints.txt").read_text()
        (pip,) = re.findall(r"(?m)^pip\b.*", constraints)
        with tempfile.TemporaryDirectory() as folder:
            install = ["uv", "pip", "install", "--quiet", "--no-deps", "--target", folder]
            python = bin_of(self.salt) / "python"
            wanted = [f"relenv<={relenv}", pip, "wheel<0.46"]
            subprocess.run([*install, "--python", python, *wanted], check=True)
            _copy_tree(Path(folder), packages, ("bin",))
        for file in (sdist / "pkg" / "common" / "onedir").glob("_salt_onedir_extras.*"):
            _copy_file(file, packages / file.name)
        (packages / "relenv.pth").write_text(_relenv_pth(packages / "relenv"))
        (packages / "relenv.pth").chmod(0o644)

    def _add_programs(self, info):
        entry_points = configparser.ConfigParser()
        entry_points.read(info / "entry_points.txt")
        for name, target in entry_points["console_scripts"].items():
            module, function = target.split(":")
            text = _PROGRAM.format(python=self.python, module=module, function=function)
            (self.root / name).write_text(text)
            (self.root / name).chmod(0o755)

    def shell(self, script, *, umask=0o022, cwd=None):
        """Run commands as root, with Salt's programs on the path, and return their output."""
        command = ["sh", "-ec", script]
        done = subprocess.run(
            command, env=self.env, cwd=cwd or self.root, umask=umask, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def empty_extras(self):
        shutil.rmtree(self.extras, ignore_errors=True)

    def files_of(self, extension):
        """Return the names of a Salt extension's files in the extras folder."""
        patterns = (f"saltext/{extension}/**/*.*", f"saltext_{extension}-*")
        return sorted(path.name for pattern in patterns for path in self.extras.glob(pattern))

    def master(self, folder, **config):
        """Return a master that starts as root and drops to another user, as the packages' does."""
        master = Master(folder, user=USER.pw_name, **config)
        self.adopt(master)
        (folder / "log").touch()
        give_to_user(folder)
        return master

    def adopt(self, node):
        """Make a master or a minion run from this install."""
        node.bin, node.env = self.root, dict(self.env)
        return node


def give_to_user(*folders):
    for path in (entry for folder in folders for entry in (folder, *folder.rglob("*"))):
        os.lchown(path, USER.pw_uid, USER.pw_gid)


def _copy_tree(source, target, ignored):
    """Copy a tree with the bytecode that other tests have cached, to spare Salt's slow compile."""
    cache = os.environ.get("PYTHONPYCACHEPREFIX")
    for folder, folders, files in os.walk(source):
        if folder == str(source):
            for names in (folders, files):
                names[:] = [
                    name for name in names if not any(fnmatch.fnmatch(name, p) for p in ignored)
                ]
        copy = target / Path(folder).relative_to(source)
        for name in files:
            _copy_file(Path(folder, name), copy / name)
        for compiled in Path(cache + folder).glob("*.pyc") if cache else ():
            _copy_file(compiled, copy / "__pycache__" / compiled.name)


def _copy_file(source, target):
    """Hard-link the file if that works and every user can read it. Otherwise copy it."""
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    source = source.resolve()
    try:
        if source.stat().st_mode & 0o004:
            os.link(source, target)
            return
    except OSError:
        pass
    shutil.copy2(source, target)
    target.chmod(0o755 if os.access(source, os.X_OK) else 0o644)


def _relenv_pth(relenv):
    """Return the ``.pth`` line that starts relenv's runtime. Only relenv's build code has it."""
    for file in (relenv / "build").rglob("*.py"):
        if found := re.search(r"(?ms)^RELENV_PTH\b[^=]*= (\(.*?^\))", file.read_text()):
            return ast.literal_eval(found[1])
    raise LookupError(f"No RELENV_PTH in {relenv}")


def _sdist(version):
    """Return the folder of Salt's unpacked sdist in uv's cache, downloading it if need be."""

    def unpacked():
        cache = subprocess.check_output(["uv", "cache", "dir"], text=True).strip()
        places = (f"sdists-*/{index}/salt/{version}/*/src/pkg" for index in ("pypi", "index/*"))
        return [pkg.parent for place in places for pkg in Path(cache).glob(place)]

    if not unpacked():
        # uv has no download command. Without setuptools, an install unpacks and then fails.
        with tempfile.TemporaryDirectory() as bare:
            subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, bare], check=True)
            install = ["uv", "pip", "install", "--python", bare, "--no-deps", "--refresh"]
            subprocess.run([*install, "--no-build-isolation", f"salt=={version}"], check=False)
    return unpacked()[0]
