"""What the doctor says of beacons that are in both the config and the pillar."""

import pytest

from saltext.hotpath._monitoring import doctor
from tests.support.daemons import Minion
from tests.support.monitoring import findings

PILLAR = {"beacons": {"load": []}}


@pytest.mark.parametrize(
    ("hotpath", "merge", "is_hidden"),
    [(True, None, True), (True, "yes", False), (False, True, True)],
)
def test_merging_needs_the_setting_and_the_part(scratch, hotpath, merge, is_hidden):
    minion = Minion(scratch, beacons={"status": []}, hotpath=hotpath, hotpath_merge_beacons=merge)
    fixes = [finding["fix"] for finding in findings(minion.opts, "beacons_hidden", PILLAR)]
    assert ["hotpath_merge_beacons: true" in fix for fix in fixes] == [True] * is_hidden


def test_a_roll_back_would_hide_the_merged_beacons(scratch):
    minion = Minion(scratch, beacons={"status": []}, hotpath=True, hotpath_merge_beacons=True)
    (finding,) = doctor.examine(minion.opts, PILLAR, rollback=True)["findings"]
    assert finding["message"].endswith("of the config: status.")


def test_beacons_that_are_written_as_a_list(scratch):
    (finding,) = findings(Minion(scratch).opts, "beacon_invalid", {"beacons": [{"load": []}]})
    assert "in the pillar is not a mapping" in finding["message"]
