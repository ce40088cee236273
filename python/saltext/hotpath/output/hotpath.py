"""An outputter that summarizes ``hotpath.status`` and ``hotpath.doctor``, with problems first.

Those commands use it by default. Name it to read an earlier job:

.. code-block:: bash

    salt-run jobs.lookup_jid 20260101120000000000 --out=hotpath
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from saltext.hotpath import config

    __opts__: config.Opts


def output(data: Any, **_: Any) -> str:
    """Return the summary of a runner's result, or of a mapping from minions to their results."""
    from saltext.hotpath._monitoring import summary

    return summary.render(data, __opts__)
