"""An external pillar that adds no data. Listed before and after git's, it journals each compile."""

import json
import os

from tests.soak import journal


def ext_pillar(minion_id, pillar, place):
    if place == "before":
        journal.write(__opts__["soak_journal"], "rendering", pid=os.getpid())
    else:
        versions = journal.versions_in(json.dumps(pillar))
        journal.write(__opts__["soak_journal"], "pillar", minion=minion_id, versions=versions)
    return {}
