"""A home folder of a test's own, with the user's config for git and ssh."""

import os

from tests.support.git import git
from tests.support.git_servers import openssh


class Home:
    """The user's git and ssh config. ssh ignores ``HOME``, so its file is named in git's config."""

    def __init__(self, path, monkeypatch):
        monkeypatch.setenv("HOME", str(path))
        for name in list(os.environ):
            if name.lower().endswith(("_proxy", "_auth_sock", "git_ssl_cainfo")):
                monkeypatch.delenv(name)
        self.path = path
        (path / ".ssh").mkdir()
        self.known_hosts = path / ".ssh/known_hosts"
        self.ssh_config()
        self.git_config("core.sshCommand", f"{openssh('ssh')} -F {path}/.ssh/config")

    def git_config(self, key, value):
        git(self.path, "config", f"--file={self.path}/.gitconfig", key, value)

    def ssh_config(self, *lines):
        shared = ["Host *", f"UserKnownHostsFile {self.known_hosts}", "IdentityFile none"]
        (self.path / ".ssh/config").write_text("\n".join([*lines, *shared, ""]))

    def script(self, name, text):
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return str(path)
