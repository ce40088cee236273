"""The only code that changes Salt: one file for each seam.

Each file has a ``wrap(module)``, which runs once Salt has imported that module. It checks the
module's shape before it changes anything, and its wrappers call the stock code unless the options
of the call turn the part on. It must not import the native module until then.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType

from saltext.hotpath import _parts
from saltext.hotpath._hooks import _imports


class Seam:
    def __init__(self, part: str, salt_module: str, hook: str, *, on_minions: bool = True) -> None:
        self.part = part
        self.salt_module = salt_module
        self.hook = hook
        #: False if only a master's own processes run what it wraps, whoever imports it.
        self.on_minions = on_minions


SEAMS: tuple[Seam, ...] = (
    Seam("request_broker", "salt.transport.zeromq", "request_server", on_minions=False),
    Seam("request_broker", "salt.channel.server", "pillar_reply", on_minions=False),
    Seam("codec", "salt.payload", "payload_shape"),
    Seam("codec", "salt.loader.lazy", "codec"),
    Seam("beacons", "salt.beacons", "beacon_ticks"),
    Seam("beacons", "salt.loader", "beacon_names"),
    Seam("beacons", "salt.minion", "beacon_minion"),
    Seam("git_locks", "salt.utils.gitfs", "git_locks"),
    Seam("git_provider", "salt.utils.gitfs", "git_provider"),
    Seam("git_provider", "salt.pillar", "git_pillar_errors"),
    Seam("git_provider", "salt.master", "git_updaters", on_minions=False),
    Seam("git_provider", "salt.fileserver", "git_file_client"),
    Seam("git_provider", "salt.loader.lazy", "git_runners"),
    Seam("git_provider", "salt.state", "git_commit_saltenv"),
    Seam("request_client", "salt.transport", "request_client"),
    Seam("request_client", "salt.transport.zeromq", "zeromq_clients"),
    Seam("request_client", "salt.crypt", "sign_in_race"),
    Seam("request_client", "salt.channel.client", "connect_master"),
    Seam("request_client", "salt.minion", "connect_master"),
    Seam("status", "salt.master", "daemons"),
    Seam("status", "salt.minion", "daemons"),
    Seam("status", "salt.minion", "beacon_changes"),
    Seam("status", "salt.engines", "alert_courier", on_minions=False),
    Seam("status", "salt.utils.reactor", "reactor_start", on_minions=False),
    Seam("status", "salt.utils.gitfs", "git_fetches"),
)

_is_minion = False


def install() -> None:
    """Wrap each seam now, or as soon as Salt imports it."""
    for seam in SEAMS:
        _imports.after_import(seam.salt_module, functools.partial(_take_over, seam))


def leave_out_masters_seams() -> None:
    """This program is a minion, which imports much of the master's code and never runs it."""
    global _is_minion
    _is_minion = True


def check(part: str) -> None:
    """Import the seams of `part`, so that an obstacle is known before Salt first uses them."""
    for seam in SEAMS:
        if seam.part == part:
            with _standing_down_on_error(seam):
                importlib.import_module(seam.salt_module)


def _take_over(seam: Seam, module: ModuleType) -> None:
    if _is_minion and not seam.on_minions:
        return
    with _standing_down_on_error(seam):
        importlib.import_module(f"{__name__}.{seam.hook}").wrap(module)


@contextlib.contextmanager
def _standing_down_on_error(seam: Seam) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _parts.stand_down(seam.part, f"{seam.salt_module} is not as expected ({error})")
