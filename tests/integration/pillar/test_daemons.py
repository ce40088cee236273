"""The part in a real master's workers."""

import pytest

from tests.support import pillar_site
from tests.support.daemons import Master
from tests.support.edited_salt import EditedSalt
from tests.support.fleet import Fleet
from tests.support.monitoring import status
from tests.support.pillars import one_sls


def pillar_of(fleet, number):
    minion = fleet.sign_in(f"web{number}")
    request = minion.pillar_request(**pillar_site.grains(minion.id, number))
    return minion.read_pillar(fleet.ask(request))


def test_a_master_serves_each_minion_its_own_pillar_and_counts_its_hits(scratch):
    with (
        Master(scratch / "master", hotpath=["pillar"], worker_threads=1) as master,
        Fleet(scratch / "fleet", master) as fleet,
    ):
        assert status(master)["pillar"]["caches"]["templates"]["hits"] == 0
        files = pillar_site.files(6)
        files["app0.sls"] += "password: x{{ 9999999999 | random_hash }}\n"
        pillar_site.write(master.pillar, files)
        pillars = [pillar_of(fleet, number) for number in range(8)]
        report = status(master)
    assert [pillar["app1"]["host"] for pillar in pillars] == [f"WEB{n}" for n in range(8)]
    assert len({pillar["password"] for pillar in pillars}) == 8
    assert report["parts"]["pillar"] == {"state": "on", "serving": True}
    for name, counters in report["pillar"]["caches"].items():
        assert min(counters[key] for key in ("hits", "misses", "entries", "bytes")) > 0, name
    assert "hotpath" not in master.log().replace(str(scratch), "")


@pytest.mark.oldest_and_newest
def test_a_cache_is_not_used_with_unreviewed_code(scratch):
    edited = EditedSalt(scratch / "salt")
    edited.insert("salt.utils.jinja", "SerializerExtension.parse")
    with (
        Master(scratch / "master", env=edited.env, hotpath=["pillar"], worker_threads=1) as master,
        Fleet(scratch / "fleet", master) as fleet,
    ):
        pillar_site.write(master.pillar, one_sls("v: {{ grains.id }}"))
        assert pillar_of(fleet, 0) == {"v": "web0"}
        report = status(master)
    assert report["parts"]["pillar"]["unreviewed"] == ["salt.utils.jinja.SerializerExtension.parse"]
    caches = report["pillar"]["caches"]
    assert caches["templates"]["misses"] == 0 < caches["file_mappings"]["misses"]
