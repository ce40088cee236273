"""The manual says what the code does, and its examples work."""

import collections
import inspect
import re
from pathlib import Path

import pytest
import salt.config
import salt.loader
import salt.utils.reactor
import yaml

from saltext.hotpath import config
from saltext.hotpath._git.options import Options
from tests.support.config_files import LOADERS, load
from tests.support.logs import warnings_of

PROJECT = Path(__file__).parents[2]
PAGES = sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/**/*.md")])
REFERENCE = (PROJECT / "docs" / "configuration.md").read_text()
#: Options that Salt reads and does not list.
UNDECLARED = ("beacons", "gitfs_provider", "git_pillar_provider", "winrepo_provider")
#: The loggers that can warn about an example. Others, such as the grains', warn about the machine.
RELEVANT_LOGGERS = (
    "saltext",
    "salt.config",
    "salt.loaded.ext",
    "salt.loaded.int.beacons",
    "salt.loaded.int.render",
    "salt.state",
    "salt.template",
    "salt.utils.reactor",
    "salt.utils.templates",
)
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


def yaml_blocks():
    for page in PAGES:
        text = page.read_text()
        for block in FENCED.finditer(text):
            if block[2] in ("yaml", "yml"):
                line = text.count("\n", 0, block.start()) + 1
                yield pytest.param(block[3], id=f"{page.name}:{line}")


def test_every_yaml_block_is_found():
    fences = sum(len(re.findall(r"(?i)(```|~~~) *ya?ml", page.read_text())) for page in PAGES)
    assert len(list(yaml_blocks())) == fences > 0


@pytest.mark.parametrize("block", yaml_blocks())
def test_an_example(block, tmp_path, caplog):
    """A comment on the first line may name the example's file. If not, it must suit any daemon."""
    heading = block.partition("\n")[0] if block.startswith("#") else ""
    if "/srv/reactor/" in heading:
        check_reaction(block, tmp_path)
    elif "/srv/pillar/" in heading:
        written = yaml.safe_load(block)["hotpath_rollout"].get("config", {"hotpath": True})
        check_config(yaml.safe_dump(written), "minion", tmp_path)
    else:
        for role in re.findall(r"/etc/salt/(master|minion)", heading) or LOADERS:
            check_config(block, role, tmp_path)
    assert warnings_of(caplog, *RELEVANT_LOGGERS) == []


def check_reaction(text, folder):
    (folder / "reaction.sls").write_text(text)
    reactor = salt.utils.reactor.Reactor(load(folder, "master", b""))
    data = collections.defaultdict(lambda: "a: 'text' {that} could\nbreak YAML")
    try:
        assert reactor.reactions("salt/hotpath/any", data, [str(folder / "reaction.sls")])
    finally:
        if hasattr(reactor.minion, "destroy"):
            reactor.minion.destroy()


def check_config(text, role, folder):
    opts = load(folder, role, text.encode())
    typed = yaml.safe_load(text)
    assert typed.keys() <= opts.keys(), "Salt has read each key"
    known = {*salt.config.VALID_OPTS, *UNDECLARED, *config.SETTINGS, "hotpath"}
    assert typed.keys() <= known
    assert config.faults(opts) == []

    for name, items in typed.get("beacons", {}).items():
        module = next((item["beacon_module"] for item in items if "beacon_module" in item), name)
        is_valid, why = salt.loader.beacons(opts, {})[f"{module}.validate"](items)
        assert is_valid, why
    for job in typed.get("schedule", {}).values():
        function = salt.loader.minion_mods(opts)[job["function"]]
        inspect.signature(function).bind(*job.get("args", ()), **job.get("kwargs", {}))
    for remote in typed.get("gitfs_remotes", []):
        Options("gitfs", opts, remote)
    for source in typed.get("ext_pillar", []):
        for remote in source.get("git", []):
            Options("git_pillar", opts, remote)


def test_the_reference_has_each_setting_with_its_default_and_limit():
    def shown(setting):
        default = "none" if setting.default in ("", ()) else str(setting.default).lower()
        return setting.key, default, str(getattr(setting, "minimum", ""))

    rows = re.findall(r"^\| `(hotpath_\w+)` \| (\S+) \| (\d*) ?\|", REFERENCE, re.MULTILINE)
    assert sorted(rows) == sorted(map(shown, config.SETTINGS.values()))


#: Where the code has each row of the table of fixed limits.
FIXED_LIMITS = [
    ("python/saltext/hotpath/_beacons/delivery.py", "MAX_BATCH_BYTES"),
    ("python/saltext/hotpath/_beacons/service.py", "MAX_BACKLOG"),
    ("src/git/read/tree.rs", "MAX_ENTRIES"),
    ("src/git/read/tree.rs", "MAX_LINKS"),
    ("src/git/fetch/submodules.rs", "MAX_NESTING"),
    ("src/request/broker/classify/scan.rs", "MAX_SCANNED"),
    ("src/request/broker/server/client.rs", "HANDSHAKE_TIMEOUT"),
    ("python/saltext/hotpath/_events/writer.py", "MAX_WAIT"),
    ("src/python/codec/mod.rs", "MAX_DEPTH"),
]


def test_the_reference_has_the_fixed_limits_of_the_code():
    def constant(file, name):
        pattern = rf"^(?:.*const )?{name}(?:: \w+)? = (?:Duration::from_secs)?([\d_ ()*<-]+);?$"
        (arithmetic,) = re.findall(pattern, (PROJECT / file).read_text(), re.MULTILINE)
        return eval(arithmetic)

    table = REFERENCE.partition("## Fixed limits")[2]
    rows = re.findall(r"^\|[^|]+\| ([\d,]+) ?(\w*) \|", table, re.MULTILINE)
    units = {"": 1, "s": 1, "KiB": 1 << 10, "MiB": 1 << 20}
    stated = [int(number.replace(",", "")) * units[unit] for number, unit in rows]
    assert stated == pytest.approx([constant(*limit) for limit in FIXED_LIMITS], rel=0.005)


def test_the_reference_has_each_part():
    assert tuple(re.findall(r"^\| \[`(\w+)`\]", REFERENCE, re.MULTILINE)) == config.PARTS


def test_no_other_page_has_a_table_of_settings():
    for page in PAGES:
        rows = set(re.findall(r"^\| `(\w+)` \|", page.read_text(), re.MULTILINE))
        assert page.name == "configuration.md" or rows.isdisjoint(config.SETTINGS), page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere(page):
    prose = FENCED.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", target.read_text()), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", item.lower()).replace(" ", "-") for item in headings]
            assert anchor in anchors, f"{path}#{anchor}"
