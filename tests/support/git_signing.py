"""Real SSH and OpenPGP keys, and commits and tags that are signed with them."""

import contextlib
import functools
import os
import shutil
import subprocess
from pathlib import Path

_FINDER = Path(__file__).parents[2] / "ci" / "find-program"


def _run(*command, stdin=b""):
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@functools.cache
def _find(program, package):
    """Return the program's path. If it had to be fetched, add its folder to the ``PATH``."""
    path = _run(_FINDER, program, package).decode().strip()
    if not shutil.which(program):
        os.environ["PATH"] += f":{Path(path).parent}"
    return path


class Key:
    #: The options with which git signs with this key.
    options = ()

    def commit(self, repository, files):
        repository.commit(files)
        repository.git(
            *self.options, "commit", "--quiet", "--amend", "--allow-empty", "--no-edit", "-S"
        )
        return repository.git("rev-parse", "HEAD")

    def tag(self, repository, name):
        repository.git(*self.options, "tag", "--force", "--sign", "--message", name, name)


class SshKey(Key):
    def __init__(self, path):
        self.path, self.keygen = path, _find("ssh-keygen", "openssh")
        _run(self.keygen, "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path)
        self.public = path.with_suffix(".pub").read_text().strip()
        self.options = ("-c", "gpg.format=ssh", "-c", f"user.signingKey={path}")

    def allowed(self, options=""):
        """Return this key's line of an allowed-signers file."""
        return f"{self.path.name}@example.org {options} {self.public}\n".encode()

    def certified_by(self, authority, principal):
        """Sign with a certificate from now on."""
        _run(self.keygen, "-s", authority.path, "-I", "id", "-n", principal, f"{self.path}.pub")
        self.options = ("-c", "gpg.format=ssh", "-c", f"user.signingKey={self.path}-cert.pub")
        return self


class Keyring:
    """A home folder of gpg's. As a context manager, it ends the agent that signing starts."""

    def __init__(self, home):
        self.home, self.program = home, _find("gpg", "gnupg")
        home.mkdir(mode=0o700)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for action in (("--kill", "gpg-agent"), ("--remove-socketdir",)):
            with contextlib.suppress(AssertionError):
                _run(f"{self.program}conf", "--homedir", self.home, *action)


class PgpKey(Key):
    """A key that signs with a subkey. If `expired`, it lived and signs on a day in 2020."""

    def __init__(self, keyring, name, expired=False):
        self.home, self.program = keyring.home, keyring.home / f"{name}.sh"
        clock = "--faked-system-time 20200101T000000!" if expired else ""
        self.program.write_text(
            f"#!/bin/sh\nexec {keyring.program} --homedir {self.home} {clock} --batch "
            '--pinentry-mode loopback --passphrase "" "$@"\n'
        )
        self.program.chmod(0o755)
        status = self.gpg("--status-fd=1", "--quick-generate-key", name, "ed25519", "cert", "never")
        self.id = status.partition(b"KEY_CREATED P ")[2].split()[0].decode()
        self.gpg("--quick-add-key", self.id, "ed25519", "sign", "1d" if expired else "never")
        self.options = ("-c", f"gpg.program={self.program}", "-c", f"user.signingKey={self.id}")

    def gpg(self, *arguments, stdin=b""):
        return _run(self.program, *arguments, stdin=stdin)

    def allowed(self, armor=True):
        return self.gpg(*(["--armor"] if armor else []), "--export", self.id)

    def revocation(self):
        certificate = (self.home / "openpgp-revocs.d" / f"{self.id}.rev").read_bytes()
        # gpg puts a colon before the armor, so that nobody imports it by accident.
        return certificate[certificate.index(b":-----BEGIN") + 1 :]
