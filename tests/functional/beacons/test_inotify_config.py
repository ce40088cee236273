"""The inotify beacon's config: common spellings work, and errors are reported with the reason."""

import fnmatch
import os
import re
import subprocess

import pytest
import yaml

from saltext.hotpath._beacons import registry

PREFIX = "Configuration for inotify beacon "


def files(path, **options):
    return [{"files": {str(path): options}}]


def validator(ticker, **config):
    return ticker({}, **config).salt.beacons["inotify.validate"]


def test_invalid_configs_get_the_same_message_as_from_stock(ticker):
    stock, ours = validator(ticker, hotpath=False), validator(ticker)
    for config in [
        {},
        [],
        [{}],
        [{"files": None}],
        [{"files": ["/etc"]}],
        [{"files": {"/etc": None}}],
        [{"files": {"/etc": ["modify"]}}],
        files("/etc", colour="red"),
        files("/etc", auto_add="yes"),
        files("/etc", recurse=1),
        files("/etc", mask=2),
        files("/etc", mask=["modify", "changed"]),
        [{"files": {"/etc": {"mask": ["modify"]}, "odd": {"mask": ["changed"]}}}],
    ]:
        assert not stock(config)[0]
        assert ours(config) == stock(config)
    assert ours(files("/etc", mask=["modify"])) == stock(files("/etc", mask=["modify"]))


UNUSABLE_PATHS = [
    ("w/", {}, '"w/", which is not absolute'),
    ("~/notes", {}, '"~/notes", which is not absolute'),
    (404, {}, '"404", which is not absolute'),
    ("/srv/**/*.conf", {}, "use recurse"),
    ("/a\0b", {}, "NUL"),
    ("/a" * 3000, {}, "6000 bytes"),
    ("/no/a", {"exclude": [{"*.swp": {"regex": True}}]}, "'*.swp', which is not a valid"),
    ("/no/b", {"exclude": [{"(?a)(?u)": {"regex": True}}]}, "'(?a)(?u)', which is not a valid"),
    ("/no/c", {"exclude": [["*.swp"]]}, "a list inside the list"),
    ("/no/d", {"exclude": ["\udce9"]}, "not Unicode"),
]


def test_an_error_that_stock_misses_is_named_if_no_path_is_left(ticker):
    validate = validator(ticker)
    for path, options, named in [*UNUSABLE_PATHS, ("/etc", {"mask": "changed"}, "option changed.")]:
        is_valid, message = validate([{"files": {path: options}}])
        assert not is_valid
        assert message.startswith(PREFIX)
        assert named in message


@pytest.mark.parametrize("hotpath", [False, True])
def test_an_unusable_path_leaves_the_others_watched(ticker, watched, caplog, hotpath):
    paths = {path: {"mask": ["create"], **options} for path, options, _ in UNUSABLE_PATHS}
    paths[str(watched)] = {"mask": ["create"]}
    minion = ticker({"inotify": [{"files": paths}]}, hotpath=hotpath and ["beacons"])
    minion.tick()
    (watched / "f").touch()
    assert minion.changes() == [("IN_CREATE", "f")]
    if hotpath:
        minion.refresh()
        minion.tick()
        errors = [
            record.getMessage() for record in caplog.records if "skips" in record.getMessage()
        ]
        assert len(errors) == len(UNUSABLE_PATHS)
        for error, (path, _, named) in zip(errors, UNUSABLE_PATHS):
            assert f"'inotify' skips the path {repr(str(path))[:50]}" in error
            assert named in error
        assert registry.for_minion(minion.opts).running["inotify"].describe()["paths"] == [
            str(watched)
        ]


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("", {}),
        ("/", {"mask": "modify"}),
        ("//", {"mask": "IN_MODIFY, IN_ATTRIB"}),
        ("/*.conf", {"mask": ["MODIFY"]}),
        ("", {"mask": ["modify", "dont_follow"], "coalesce": True}),
        ("", {"dont_follow": True}),
        ("", {"exclude": "*.swp"}),
    ],
)
def test_common_spellings_of_paths_and_options_work(ticker, watched, suffix, options):
    minion = ticker({"inotify": files(f"{watched}{suffix}", **options)})
    minion.tick()
    (watched / "site.conf").write_text("x")
    assert ("IN_MODIFY", "site.conf") in minion.changes()


@pytest.mark.parametrize(
    ("module", "together"),
    [
        ("inotify", "interval disable_during_state_run"),
        ("inotify", "interval files"),
        ("inotify", "enabled files"),
        ("hotpath_inotify", "enabled beacon_module"),
        ("hotpath_inotify", "beacon_module files enabled interval disable_during_state_run"),
    ],
)
def test_settings_may_share_one_list_item(ticker, watched, module, together):
    settings = {
        "beacon_module": module,
        "files": {str(watched): {"mask": ["create"]}},
        "enabled": True,
        "interval": 1,
        "disable_during_state_run": True,
    }
    shared = {key: settings.pop(key) for key in together.split()}
    minion = ticker({"named": [shared, *({key: value} for key, value in settings.items())]})
    minion.tick()
    for name in "ab":
        (watched / name).touch()
        assert minion.changes() == [("IN_CREATE", name)]


def test_coalesce_under_a_path_is_for_that_path(ticker, watched):
    paths = {str(watched / name): {"mask": ["modify"], "coalesce": name == "a"} for name in "ab"}
    for name in "ab":
        (watched / name).touch()
    minion = ticker({"inotify": [{"files": paths}]})
    minion.tick()
    for name in "babab":
        with (watched / name).open("a") as file:
            file.write("x")
    assert [name for _, name in minion.changes()] == ["b", "a", "b"]


NAMES = [
    "a.swp",
    ".a.swp",
    "a.swpx",
    "log.1",
    "LOG",
    "é~",
    "a[1]",
    "a&b",
    "a-b",
    "<a>",
    "{x}",
    "a b",
]


@pytest.mark.parametrize(
    "pattern",
    [
        r"\.swp$",
        r"(?i)/log\Z",
        r"/(?!a)[^/]*$",
        r"(?<=\.)\d$",
        r"/\w~$",
        r"[]~]$",
        r"/a[&\-]b$",
        r"\<a\>",
        r"{x}",
        r"(?a)/\W[^\w]$",
        r"/[\w.]{5,255}$",
        r"/\141\040b",
        r"\N{TILDE}",
        r"/a\ b$",
        r"/(?P<one>a)\.s(?#note)wp.{,1}$",
        r"(?x) a \[ \d \]  # spaced out",
    ],
)
def test_a_regex_excludes_what_python_finds(ticker, watched, pattern):
    kept = [name for name in NAMES if not re.search(pattern, str(watched / name))]
    assert reported_with_exclude(ticker, watched, {pattern: {"regex": True}}) == kept != NAMES


@pytest.mark.parametrize("pattern", ["*.swp", "*/?~", "*/a[!.]?", "*[[]1]", "*/a[1*", "*{x}"])
def test_a_wildcard_excludes_what_python_matches(ticker, watched, pattern):
    kept = [name for name in NAMES if not fnmatch.fnmatch(str(watched / name), pattern)]
    assert reported_with_exclude(ticker, watched, pattern) == kept != NAMES


def reported_with_exclude(ticker, watched, exclude):
    minion = ticker({"inotify": files(watched, mask=["create"], exclude=[exclude])})
    minion.tick()
    for name in NAMES:
        (watched / name).touch()
    return [name for _, name in minion.changes()]


def test_a_name_that_is_not_utf8_is_escaped_as_the_manual_says(ticker, watched):
    names = [b"before", b"caf\xe9", rb"caf\xe9", b"after"]
    minion = ticker({"inotify": files(watched, mask=["create"])})
    minion.tick()
    for name in names:
        (watched / os.fsdecode(name)).touch()

    def restore(path):
        return re.sub(
            rb"\\x(5c|[89a-f][0-9a-f])", lambda match: bytes([int(match[1], 16)]), path.encode()
        )

    assert [restore(name) for _, name in minion.changes()] == names


def test_a_bad_new_config_leaves_the_last_one_watching(ticker, watched):
    good = files(watched, mask=["create"])
    minion = ticker({"inotify": good})
    minion.tick()
    minion.opts["beacons"] = {"inotify": files(watched, mask=["craete"])}
    assert minion.tick() == []
    (watched / "f").touch()
    minion.opts["beacons"] = {"inotify": good}
    assert minion.changes() == [("IN_CREATE", "f")]


REAL_WORLD_CONFIG = """
inotify:
  - files: {ROOT/shadow: {mask: [modify]}}
  - interval: 300
  - coalesce: True
file_renew:
  - beacon_module: inotify
  - disable_during_state_run: True
  - interval: 5
  - files:
      ROOT/a: {mask: [close_write], recurse: False, auto_add: False, coalesce: True}
      ROOT/b: {mask: [close_write], recurse: False, auto_add: False, coalesce: True}
"""


def test_a_real_world_config_reports_the_files_that_sed_replaces(ticker, watched):
    paths = [watched / name for name in ("shadow", "a", "b")]
    for path in paths:
        path.write_text("0")
    minion = ticker(yaml.safe_load(REAL_WORLD_CONFIG.replace("ROOT", str(watched))))
    minion.tick()
    for _ in range(2):
        subprocess.run(["sed", "-i", "s/^/1/", *paths], check=True)
        assert sorted(change for _ in range(300) for change in minion.changes()) == [
            ("IN_CLOSE_WRITE", "a"),
            ("IN_CLOSE_WRITE", "b"),
            *(("IN_IGNORED", name) for name in ("a", "b", "shadow")),
            ("IN_MODIFY", "shadow"),
        ]


def test_quoted_values_of_salts_own_settings_mean_what_they_say(ticker, watched):
    quoted = {"interval": "2"}, {"run_once": "false"}, {"disable_during_state_run": "no"}
    minion = ticker(
        {
            "inotify": [*files(watched, mask=["create"]), *quoted],
            "idle": [*files(watched), {"beacon_module": "inotify"}, {"enabled": "false"}],
        }
    )
    minion.tick()
    for name in "ab":
        (watched / name).touch()
        assert [change for _ in range(3) for change in minion.changes()] == [("IN_CREATE", name)]


@pytest.mark.parametrize(
    ("setting", "named"),
    [({"interval": "5s"}, "interval '5s'"), ({"run_once": "maybe"}, "run_once set to 'maybe'")],
)
def test_an_invalid_value_of_salts_own_settings_is_named(ticker, scratch, setting, named):
    config = [*files(scratch), setting]
    assert named in validator(ticker)(config)[1]
    minion = ticker({"inotify": config})
    assert [minion.tick() for _ in range(2)] == [[], []]
