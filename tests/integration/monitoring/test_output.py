"""What ``salt``, ``salt-run`` and ``salt-call`` print for the status and the doctor."""

import copy
import json
import re

import pytest

from tests.support.daemons import Master, Minion, scratch_folder

pytestmark = pytest.mark.oldest_and_newest

#: The tests' programs find the package through this variable alone.
WITHOUT_PACKAGE = {"PYTHONPATH": ""}


@pytest.fixture(scope="module")
def fleet(stock_master):
    with scratch_folder() as folder:
        well = Minion(folder / "out-well", stock_master, hotpath=True)
        with well, Minion(folder / "out-bare", stock_master, env=WITHOUT_PACKAGE):
            yield well


def test_salt_gives_a_line_to_a_healthy_minion_and_to_one_without_the_package(stock_master, fleet):
    done = stock_master.shell("salt", "out-*", "hotpath.doctor")
    assert re.search(r"(?m)^out-well: Healthy\. Checked install, .*limits\.$", done.stdout)
    assert re.search(r"(?m)^out-bare: .* not installed there", done.stdout)
    assert len(done.stdout.splitlines()) <= 3
    assert done.returncode == 1


@pytest.mark.parametrize("mode", ["--batch-size=1", "--static"])
def test_salts_other_modes_print_the_summary_too(stock_master, fleet, mode):
    done = stock_master.shell("salt", mode, "--force-color", "out-well", "hotpath.status")
    assert re.search(r"(?m)^\x1b\[[\d;]+mout-well: \x1b\[[\d;]+mrunning, started ", done.stdout)
    assert "jid" not in done.stdout
    assert "retcode" not in done.stdout


def test_a_master_without_the_package_prints_the_verdict_and_no_error(stock_master, fleet):
    bare = copy.copy(stock_master)
    bare.env = {**stock_master.env, **WITHOUT_PACKAGE}
    done = bare.shell("salt", "out-well", "hotpath.doctor")
    assert re.search(r"summary:\s+Healthy\. Checked ", done.stdout)
    assert "outputter" not in done.stderr
    assert done.returncode == 0


def test_a_compound_command_keeps_salts_layout_and_has_the_verdict(stock_master, fleet):
    done = stock_master.shell("salt", "out-well", "hotpath.doctor,test.ping", ",")
    assert re.search(r"summary:\s+Healthy\. Checked .*\s+test.ping:\s+True", done.stdout)


def test_salt_call_prints_the_summary_and_json_keeps_its_keys(fleet):
    assert fleet.shell("salt-call", "hotpath.status").stdout.startswith("minion: running, started ")
    result = fleet.call("hotpath.doctor")
    assert (result["findings"], result["retcode"]) == ([], 0)


def test_salt_run_prints_the_summary_and_keeps_its_exit_code(scratch):
    master = Master(scratch, hotpath=True, hotpath_git_remotes={"nowhere": {"signers": "/keys"}})
    (scratch / "cache" / "proc").mkdir(parents=True)  # As a master that has run leaves it.
    done = master.shell("salt-run", "hotpath.doctor")
    assert done.stdout.startswith("1 serious problem, 1 warning. Checked install, ")
    as_json = master.shell("salt-run", "--out=json", "hotpath.doctor")
    assert json.loads(as_json.stdout).keys() == {"findings", "retcode", "summary"}
    assert (done.returncode, as_json.returncode) == (1, 1)
