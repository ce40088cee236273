"""Show what saltext-hotpath is doing on the master."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from saltext import hotpath

if TYPE_CHECKING:
    from saltext.hotpath import config

    __context__: dict[str, Any]
    __opts__: config.Opts


def status() -> dict[str, Any]:
    """
    Report on the running master daemon: its versions, each part's state (``on``, ``off`` or
    ``stood down``) and why it is not on, its git remotes and locks, its broker, and any syndic.

    CLI Example:

    .. code-block:: bash

        salt-run hotpath.status
    """
    from saltext.hotpath._monitoring import report

    return report.status(__opts__)


def doctor(rollback: bool = False) -> dict[str, Any]:
    """
    List what is wrong on the master, each finding with its severity and its fix. Exit with 1 if
    one is ``serious``. For parts that are off, list the bugs of this Salt that they would fix.

    rollback
        Instead, list the config that stock Salt would refuse (``serious``) or treat differently
        (``warning``). Fix those before you remove the package.

    CLI Example:

    .. code-block:: bash

        salt-run hotpath.doctor
        salt-run hotpath.doctor rollback=True
    """
    try:
        from saltext.hotpath._monitoring import doctor as checks

        # The attribute is missing if the package's ``__init__.py`` is truncated.
        load_failure = getattr(hotpath, "failure", None)
        result = checks.examine(
            __opts__, {}, rollback=rollback, load_failure=load_failure, with_summary=True
        )
    except Exception:
        if not hotpath.failure:
            raise
        result = hotpath.verdict_on(*hotpath.failure)
    return _with_retcode(result)


def metrics(textfile: str | None = None) -> str | dict[str, Any]:
    """
    Return the master's status in Prometheus's text format.

    textfile
        Write the metrics to this file instead, for node_exporter's textfile collector. It must be
        a full path that ends in ``.prom``. The file is replaced atomically, and is world-readable.

    CLI Example:

    .. code-block:: bash

        salt-run hotpath.metrics
        salt-run hotpath.metrics textfile=/var/lib/node_exporter/hotpath_master.prom
    """
    from saltext.hotpath._monitoring.metrics import TextfileError, export

    try:
        return export(__opts__, textfile)
    except TextfileError as error:
        return _with_retcode({"error": str(error), "retcode": 1})


def _with_retcode(result: dict[str, Any]) -> dict[str, Any]:
    """Set both return codes: ``salt-run`` exits by the key, the job's success uses the context."""
    if result["retcode"]:
        __context__["retcode"] = result["retcode"]
    return result
