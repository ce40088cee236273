"""
Fire an event with the status of the configured services. It takes the stock beacon's options.

.. code-block:: yaml

    beacons:
      web_health:
        - beacon_module: hotpath_service
        - services:
            nginx: {onchangeonly: True, delay: 10}
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from saltext.hotpath._beacons import registry
from saltext.hotpath._beacons.service import ServiceBeacon as HotpathBeacon

if TYPE_CHECKING:
    __opts__: dict[str, Any]
    __salt__: dict[str, Any]


def validate(config: object) -> tuple[bool, str]:
    """Return whether `config` is valid, and if not, why."""
    return HotpathBeacon.validate(config)


def beacon(config: list[Any]) -> list[dict[str, Any]]:
    """Check each service's status, and return the events that are due."""
    return registry.for_minion(__opts__).call(HotpathBeacon, config, __opts__, __salt__)
