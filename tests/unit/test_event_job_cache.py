"""The calls that Salt's ``store_job`` makes to a job cache other than Salt's ``local_cache``."""

import json
import types

import pytest
import salt.loader
import salt.utils.job

import saltext.hotpath  # noqa: F401
from tests.support.daemons import Master

RETURNER = """
import json

def _logged(name, result):
    def function(*args, **kwargs):
        with open(__opts__["root_dir"] + "/calls", "a") as file:
            print(json.dumps([name, args, kwargs]), file=file)
        return result
    return function

prep_jid = _logged("prep_jid", "20260101000000000001")
get_load = _logged("get_load", {"fun": "test.ping"})
save_load = _logged("save_load", None)
returner = _logged("returner", None)
"""


@pytest.mark.parametrize("name", ["database", "local_cache"])
def test_a_sites_own_job_cache_gets_the_calls_that_it_gets_on_stock(scratch, name):
    (scratch / "returners").mkdir()
    (scratch / "returners" / f"{name}.py").write_text(RETURNER)

    def calls(is_on):
        config = {"master_job_cache": name, "returner_dirs": [str(scratch / "returners")]}
        master = Master(scratch / str(is_on), hotpath=["events"] if is_on else False, **config)
        opts = master.opts
        master_minion = types.SimpleNamespace(returners=salt.loader.returners(opts, {}))
        for jid in ("20260101000000000000", "20260101000000000000", "req"):
            load = {"jid": jid, "id": "web", "fun": "test.ping", "return": True}
            salt.utils.job.store_job(opts, load, mminion=master_minion)
        return [json.loads(line) for line in (master.root / "calls").read_text().splitlines()]

    stock = calls(False)
    assert [call[0] for call in stock].count("returner") == 3
    assert calls(True) == stock
