"""Extracts shell commands from the manual, so that the tests run them as they are written."""

import re

from tests.install.wheels import PROJECT


def block(page, words):
    """Return the first fenced code block of `page` that contains `words`."""
    blocks = re.findall(r"(?ms)^```\w+\n(.*?)^```$", (PROJECT / page).read_text())
    return next(text for text in blocks if words in text)


def on(node, onedir, commands):
    """Rewrite `commands` for the test's folders. Drop ``systemctl``: the test restarts daemons."""
    commands = re.sub(r"/etc/salt/(minion|master)\.d", f"{node.conf}/{node.role}.d", commands)
    commands = re.sub(r"(?m)^systemctl .*", "", commands)
    program = "salt-run" if node.role == "master" else "salt-call"
    commands = re.sub(r"(?m)^salt-(call|run) ", f"{program} -c {node.conf} --out=json ", commands)
    commands = commands.replace("/opt/saltstack/salt/bin/python3", str(onedir.python))
    return commands.replace("/opt/saltstack/salt", str(onedir.root))
