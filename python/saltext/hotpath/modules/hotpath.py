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
    # Only salt-call prints through our outputter: a master may not have this package.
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
    one is ``serious``. For parts that are off, list the bugs of this Salt that they would fix.

    rollback
        Instead, list the config that stock Salt would refuse (``serious``) or treat differently
        (``warning``). Fix those before you remove the package.

    CLI Example:

    .. code-block:: bash

        salt '*' hotpath.doctor
        salt '*' hotpath.doctor rollback=True
    """
    try:
        from saltext.hotpath._monitoring import doctor as checks

        # The attribute is missing if the package's ``__init__.py`` is truncated.
        load_failure = getattr(hotpath, "failure", None)
        result = checks.examine(
            __opts__, __pillar__, rollback=rollback, load_failure=load_failure, with_summary=True
        )
    except Exception:
        if not hotpath.failure:
            raise
        result = hotpath.verdict_on(*hotpath.failure)
    if result["retcode"]:
        __context__["retcode"] = result["retcode"]
    return result


def metrics(textfile: str | None = None) -> str:
    """
    Return the minion's status in Prometheus's text format.

    textfile
        Write the metrics to this file instead, for node_exporter's textfile collector. It must be
        a full path that ends in ``.prom``. The file is replaced atomically, and is world-readable.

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
