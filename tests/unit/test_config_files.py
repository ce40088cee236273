"""However an editor saves a config file, the settings are the same, or an error names the cause."""

import builtins
import codecs

import pytest

from saltext.hotpath import config
from tests.support.config_files import load


def non_default(setting):
    """Return a value that is not the default: as it is typed, and as it is parsed."""
    if isinstance(setting.default, bool):
        return str(not setting.default), not setting.default
    if isinstance(setting.default, int):
        return str(setting.default + 1), setting.default + 1
    if isinstance(setting, config.OneOf):
        return setting.words[-1], setting.words[-1]
    return "/srv/a file", ("/srv/a file",) if isinstance(setting, config.Paths) else "/srv/a file"


TYPED = {"hotpath": "true"} | {
    key: non_default(setting)[0] for key, setting in config.SETTINGS.items()
}
PARSED = {key: non_default(setting)[1] for key, setting in config.SETTINGS.items()}


def saved(line="{}: {}\n", start=b"", first="hotpath"):
    keys = sorted(TYPED, key=lambda key: key != first)
    return start + "".join(line.format(key, TYPED[key]) for key in keys).encode()


FILES = {
    "plain": saved(),
    "CRLF": saved("{}: {}\r\n"),
    "double quotes": saved('{}: "{}"\n'),
    "single quotes and CRLF": saved("{}: '{}'\r\n"),
    "spaces and comments": saved("{} :   {}   # why\n\n"),
    "no last newline": saved().rstrip(),
    "BOM before a comment": saved(start=codecs.BOM_UTF8 + b"# Ours\r\n"),
    **{f"BOM before {key}": saved('{}: "{}"\r\n', codecs.BOM_UTF8, key) for key in TYPED},
}


@pytest.mark.parametrize("is_included", [False, True], ids=["main", ".d"])
@pytest.mark.parametrize("role", ["master", "minion"])
def test_every_setting_however_it_is_saved(tmp_path, role, is_included):
    for name, content in FILES.items():
        opts = load(tmp_path, role, content, is_included=is_included)
        assert config.faults(opts) == [], name
        assert config.choice(opts).parts == set(config.PARTS), name
        assert {key: setting.read(opts) for key, setting in config.SETTINGS.items()} == PARSED, name


@pytest.mark.parametrize("line", ["hotpath: true", "gitfs_provider: hotpath"])
def test_a_byte_order_mark_that_becomes_part_of_a_key_is_named(tmp_path, monkeypatch, line):
    """YAML drops the mark, unless the daemon's locale has decoded it as other characters."""
    monkeypatch.setattr(builtins, "__salt_system_encoding__", "latin-1")
    (error,) = config.faults(load(tmp_path, "minion", codecs.BOM_UTF8 + line.encode()))
    assert "byte order mark" in error
    assert line.partition(":")[0] in error


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("hotpath_git_timout: 5", "The closest is hotpath_git_timeout."),
        ("hotpath-git-timeout: 5", "The closest is hotpath_git_timeout."),
        ("Hotpath: true", "The closest is hotpath."),
        ("hot_path: true", "The closest is hotpath."),
        ("hotpath\N{NO-BREAK SPACE}: true", r"'hotpath\xa0'"),
        ('"\\ufeffhotpath": true', "byte order mark"),
        ("hotpath_codec: true", "write hotpath: [codec]"),
        ("hotpath:\n  git_timeout: 5", "write hotpath_git_timeout on a line of its own"),
        ("hotpath_git_timeout: 30s", "is '30s', but must be a whole number from 1"),
        ("hotpath_git_strict_host_keys: maybe", "must be true or false. Using True."),
        ("hotpath_git_known_hosts: {a: b}", "must be a path or a list of paths. Using none."),
    ],
)
def test_a_mistake_is_reported_with_its_fix(tmp_path, text, advice):
    (error,) = config.faults(load(tmp_path, "master", text.encode()))
    assert advice in error
