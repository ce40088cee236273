"""The doctor's check that the package's installed files are intact and readable."""

from __future__ import annotations

from collections.abc import Iterator

from saltext.hotpath import _files
from saltext.hotpath._monitoring.daemon_info import DaemonInfo
from saltext.hotpath._monitoring.finding import SERIOUS, Finding


def files(daemons: list[DaemonInfo], load_failure: tuple[str, str] | None) -> Iterator[Finding]:
    """Report the first of: damage now, damage that a daemon has seen, and a failure to load."""
    damage = _files.current_damage()
    # A daemon may run as another user, who cannot read what this process can.
    reported = [content for info in daemons if (content := info.read("install"))]
    if damage:
        yield Finding(SERIOUS, "install_faulty", damage.message, damage.fix)
    elif reported:
        yield Finding(SERIOUS, "install_faulty", reported[0]["message"], reported[0]["fix"])
    elif load_failure:
        yield Finding(SERIOUS, "install_faulty", *load_failure)
