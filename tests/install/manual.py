"""The manual's commands, to be run as they are written."""

import re

from tests.install.wheels import PROJECT


def block(page, words):
    """Return the first fenced block of `page` that has `words`."""
    blocks = re.findall(r"(?ms)^```\w+\n(.*?)^```$", (PROJECT / page).read_text())
    return next(it for it in blocks if words in it)


def on(node, onedir, commands):
    """Return `commands` for the folders of a test. The test itself restarts the daemon."""
    commands = re.sub(r"/etc/salt/(minion|master)\.d", f"{node.conf}/{node.role}.d", commands)
    commands = re.sub(r"(?m)^systemctl .*", "", commands)
    program = "salt-run" if node.role == "master" else "salt-call"
    commands = re.sub(r"(?m)^salt-(call|run) ", f"{program} -c {node.conf} --out=json ", commands)
    commands = commands.replace("/opt/saltstack/salt/bin/python3", str(onedir.python))
    return commands.replace("/opt/saltstack/salt", str(onedir.root))
