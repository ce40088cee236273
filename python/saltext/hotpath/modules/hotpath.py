"""Show what saltext-hotpath is doing on a minion."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from salt.exceptions import CommandExecutionError

from saltext import hotpath

if TYPE_CHECKING:
    from saltext.hotpath import config

    __context__: dict[str, Any]
    __opts__: config.Opts
    __pillar__: config.Opts

__outputter__: dict[str, str] = {}


def __virtual__() -> bool:
    # A master may lack this package, and with it the outputter.
    if __opts__.get("__cli") == "salt-call":
        __outputter__["metrics"] = "hotpath_text"
    return True


def status() -> dict[str, Any]:
    """
    Report on the running minion daemon: its versions, each part's state (``on``, ``off`` or
    ``stood down``) and why it is not on, its beacons, its requests, and any git remotes and locks.

    CLI Example:

    .. code-block:: bash

        salt '*' hotpath.status
    """
    from saltext.hotpath._monitoring import report

    return report.status(__opts__)


def doctor(rollback: bool = False) -> dict[str, Any]:
    """
    List what is wrong on the minion, each finding with its severity and its fix. The job fails if
    one is ``serious``. For parts that are off, list the faults of this Salt that they would end.

    rollback
        List instead the config that stock Salt would refuse, which is ``serious``, or read
        otherwise. Mend that before you remove the package.

    CLI Example:

    .. code-block:: bash

        salt '*' hotpath.doctor
        salt '*' hotpath.doctor rollback=True
    """
    try:
        from saltext.hotpath._monitoring import install

        verdict = install.examine(__opts__, __pillar__, rollback=rollback)
    except Exception:
        if not hotpath.failure:
            raise
        verdict = hotpath.verdict_on(*hotpath.failure)
    if verdict["retcode"]:
        __context__["retcode"] = verdict["retcode"]
    return verdict


def metrics(textfile: str | None = None) -> str:
    """
    Return the minion's status in Prometheus's text format.

    textfile
        Write it to this file instead, in one step and readable by all, for node_exporter's textfile
        collector. It is a full path that ends in ``.prom``.

    CLI Example:

    .. code-block:: bash

        salt-call hotpath.metrics
        salt '*' hotpath.metrics textfile=/var/lib/node_exporter/hotpath_minion.prom
    """
    from saltext.hotpath._monitoring.metrics import TextfileError, export

    try:
        return export(__opts__, textfile)
    except TextfileError as error:
        raise CommandExecutionError(str(error)) from error
