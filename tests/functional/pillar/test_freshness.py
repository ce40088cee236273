"""Every change on disk counts in the next compile, and no compile sees another's state."""

import os
import resource
import shutil

import pytest
import salt.fileclient
import salt.loader

from saltext.hotpath._git.scope import setting
from saltext.hotpath._pillar import cache, salt_files, scope
from tests.support import pillar_site
from tests.support.pillars import Compiler, counter, one_sls
from tests.support.waiting import wait_for

CALLER = "v: {{ salt['own.value']() }}"
IS_MAPPED = "#!py\ndef run(): return dict(v='{}' in __salt__.file_mapping)"


def warm(compiler):
    """Compile until every cache serves, and return the pillar."""
    return [compiler.ours() for _ in range(3)][-1]


def keeping_times(path, change):
    """Make a change that leaves the times of `path` as they are, as if it were very quick."""
    before = path.stat()
    change()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edit_of_the_same_size_and_a_deletion(tmp_path):
    files = one_sls("{% from 'lib' import b %}{a: {{ 1 }}, b: {{ b }}}", lib="{% set b = 1 %}")
    compiler = Compiler(tmp_path, files)
    assert warm(compiler) == {"a": 1, "b": 1}
    for path in (compiler.root / "data.sls", compiler.root / "lib"):
        keeping_times(path, lambda path=path: path.write_text(path.read_text().replace("1", "2")))
    assert compiler.both() == {"a": 2, "b": 2}
    (compiler.root / "data.sls").unlink()
    assert "not available" in compiler.both()["_errors"][0]


def test_a_module_that_is_synced_edited_and_removed(tmp_path, monkeypatch):
    # Python's own bytecode files would hide an edit of the same size and second, on stock too.
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    compiler = Compiler(tmp_path, one_sls("v: {{ salt['test.echo']('stock') }}"))
    folder = compiler.modules / "modules"
    module = folder / "test.py"
    assert warm(compiler) == {"v": "stock"}
    folder.mkdir(parents=True)
    hits = counter("file_mappings")
    assert warm(compiler) == {"v": "stock"}
    assert counter("file_mappings") > hits
    keeping_times(folder, lambda: module.write_text("def echo(_): return 1"))
    assert compiler.ours() == warm(compiler) == {"v": 1}
    keeping_times(module, lambda: module.write_text("def echo(_): return 2"))
    assert compiler.ours() == {"v": 2}
    keeping_times(folder, module.unlink)
    assert compiler.ours() == {"v": "stock"}


def test_a_folder_that_becomes_a_package(tmp_path):
    compiler = Compiler(tmp_path, one_sls(IS_MAPPED.format("own")))
    (compiler.modules / "modules" / "own").mkdir(parents=True)
    assert warm(compiler) == {"v": False}
    (compiler.modules / "modules" / "own" / "__init__.py").touch()
    assert compiler.both() == {"v": True}


def test_a_disabled_module_is_not_in_a_cached_mapping(tmp_path):
    compiler = Compiler(tmp_path, one_sls(IS_MAPPED.format("cmdmod")))
    assert warm(compiler) == {"v": True}
    compiler.opts["disable_modules"] = ["cmdmod"]
    assert compiler.both() == {"v": False}


def test_a_worker_that_ran_out_of_descriptors_finds_its_modules_again(tmp_path):
    def mapping():
        return salt.loader.LazyLoader([renderers], opts, tag="render").file_mapping

    compiler = Compiler(tmp_path, one_sls("v: 1"))
    compiler.ours()
    renderers = f"{salt.loader.SALT_BASE_PATH}/renderers"
    # The disabled name gives this test an entry of its own in the cache.
    opts = {**compiler.opts, "disable_renders": [str(tmp_path)]}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with setting(scope.active, True):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            without_descriptors = [mapping(), mapping()]
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert without_descriptors == [{}, {}]
        assert "jinja" in mapping()


def test_an_extension_that_is_installed_and_removed(tmp_path, monkeypatch):
    compiler = Compiler(tmp_path, one_sls("v: {{ salt['test.echo']('stock') }}"))
    packages = tmp_path / "packages"
    packages.mkdir()
    monkeypatch.syspath_prepend(packages)
    assert warm(compiler) == {"v": "stock"}
    files = {
        "late_extension/__init__.py": "",
        "late_extension/modules/test.py": "def echo(_): return 'extension'",
        "late-1.dist-info/METADATA": "Name: late\nVersion: 1\n",
        "late-1.dist-info/entry_points.txt": "[salt.loader]\nlate = late_extension\n",
    }
    pillar_site.write(packages, files)
    # Stock, too, takes half a second to notice.
    wait_for(lambda: compiler.ours() == {"v": "extension"}, "the extension")
    shutil.rmtree(packages / "late-1.dist-info")
    wait_for(lambda: compiler.ours() == {"v": "stock"}, "the extension to go")


def test_no_state_passes_from_one_compile_or_one_match_to_the_next(tmp_path):
    count = "CALLS.append(0); n = __context__['n'] = __context__.get('n', 0) + 1"
    modules = {
        "modules/own.py": f"CALLS = []\ndef value(): {count}; return [len(CALLS), n]",
        "matchers/own_match.py": f"CALLS = []\ndef match(_): {count}; return n > 1",
    }
    top = "base: {'*': [data], a: [match: own, first], b: [match: own, second]}"
    compiler = Compiler(tmp_path, {"top.sls": top, "data.sls": CALLER, "second.sls": "second: 1"})
    pillar_site.write(compiler.modules, modules)
    assert warm(compiler) == compiler.both()
    assert compiler.ours()["v"] == [1, 1]


def test_a_template_can_use_the_file_server(tmp_path):
    pillar_site.write(tmp_path / "states", {"motd": "hello"})
    sls = "v: {{ salt['cp.get_file_str']('salt://motd') }}"
    compiler = Compiler(tmp_path, one_sls(sls), file_roots={"base": [str(tmp_path / "states")]})
    assert compiler.both() == {"v": "hello"}


def test_a_broken_file_server_fails_each_sls_that_uses_it_with_the_cause(tmp_path):
    uses = "v: {{ salt['cp.list_master']() }}"
    files = {"top.sls": "base: {'*': [a, b, c]}", "a.sls": uses, "b.sls": uses, "c.sls": "c: 1"}
    compiler = Compiler(tmp_path, files, fileserver_backend=["own"], __fs_update=True)
    backend = "def envs(): return []\ndef init(): raise RuntimeError('no bucket')"
    pillar_site.write(compiler.modules, {"fileserver/own.py": backend})
    pillar = compiler.ours()
    assert pillar["c"] == 1
    assert ["no bucket" in error for error in pillar["_errors"]] == [True, True]


def test_only_an_old_file_of_salts_is_trusted_by_its_times(tmp_path):
    (tmp_path / "module.py").touch()
    assert salt_files.stamp(str(tmp_path / "module.py")) is None
    # Installing the same Salt elsewhere makes hard links, which count as a change.
    wait_for(lambda: salt_files.stamp(os.path.realpath(salt.loader.__file__)), "a stamp")


@pytest.mark.parametrize("ignored", [[], ["skip*"]])
@pytest.mark.parametrize("root", ["{}/pillar", "{}//pillar/", "{}/pillar/a/.."])
def test_the_list_of_files_is_stocks(tmp_path, ignored, root):
    names = ("top.sls", "a/b/c.sls", "a/skipped/d.sls", "é/.hidden", "../outside/e.sls")
    compiler = Compiler(tmp_path, dict.fromkeys(names, ""), file_ignore_glob=ignored)
    (compiler.root / "link").symlink_to("../outside")
    (compiler.root / "dangling").symlink_to("nowhere")
    opts = {**compiler.opts, "pillar_roots": {"base": [root.format(tmp_path), "/absent"]}}
    ours, stock = (
        salt.fileclient.PillarClient({**opts, "hotpath": parts}).file_list()
        for parts in (["pillar"], False)
    )
    assert ours == stock
    assert "link/e.sls" in ours


def test_the_caches_serve_nothing_but_a_masters_compile_with_the_part_on(tmp_path):
    compiler = Compiler(tmp_path, one_sls("v: {{ salt['test.echo'](1) }}"))
    warm(compiler)
    before = cache.statistics()
    compiler.stock()
    assert salt.loader.minion_mods({**compiler.opts, "hotpath": ["pillar"]})["test.echo"](1) == 1
    compiler.opts["__role"] = "minion"
    compiler.ours()
    assert cache.statistics() == before


def test_a_full_cache_drops_what_was_used_least_recently():
    small = cache.Cache("test", 3 * cache.MIB)
    for key in "abac":
        if not small.get(key, bool):
            small.put(key, key, cache.MIB)
    small.put("huge", "huge", 3 * cache.MIB)
    assert [small.peek(key) for key in ("a", "b", "c", "huge")] == ["a", None, "c", None]
    counters = small.statistics()
    assert counters.pop("bytes") <= 3 * cache.MIB
    assert counters == {"hits": 1, "misses": 3, "evictions": 1, "entries": 2}
