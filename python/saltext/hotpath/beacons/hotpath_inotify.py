"""
Fire an event for each change to the configured files. It takes the stock beacon's options.

.. code-block:: yaml

    beacons:
      web_config:
        - beacon_module: hotpath_inotify
        - files:
            /etc/nginx:
              mask: [close_write]
              recurse: True
              auto_add: True
              exclude: ["/etc/nginx/*.swp"]
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from saltext.hotpath._beacons import registry
from saltext.hotpath._beacons.inotify import InotifyBeacon as HotpathBeacon

if TYPE_CHECKING:
    __opts__: dict[str, Any]
    __salt__: dict[str, Any]


def validate(config: object) -> tuple[bool, str]:
    """Return whether `config` is valid, and if not, why."""
    return HotpathBeacon.validate(config)


def beacon(config: list[Any]) -> list[dict[str, Any]]:
    """Report the changes since the last call."""
    return registry.for_minion(__opts__).call(HotpathBeacon, config, __opts__, __salt__)


def close(config: list[Any]) -> None:
    """Stop watching, unless Salt is only refreshing its beacons or waiting for a state run."""
    registry.for_minion(__opts__).close(HotpathBeacon, config)
