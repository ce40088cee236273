"""Random pillars give stock's answers, for minions in turn in one process.

``HOTPATH_TEST_SEEDS=500`` searches further.
"""

import copy
import os
from collections import OrderedDict
from random import Random

import pytest
import salt.utils.dictupdate

from saltext.hotpath._pillar import copying, merging
from tests.support import pillar_site, random_pillars
from tests.support.daemons import scratch_folder
from tests.support.git import Repository
from tests.support.git_provider import Pillars
from tests.support.git_signing import Keyring, PgpKey
from tests.support.pillars import Compiler, counter, one_sls

SEEDS = range(int(os.environ.get("HOTPATH_TEST_SEEDS", "8")))


@pytest.fixture(scope="module")
def gpg():
    """Yield a gpg home folder, and the text ``hunter2`` encrypted for its key."""
    with scratch_folder() as folder, Keyring(folder / "keys") as keyring:
        key = PgpKey(keyring, "pillar")
        key.gpg("--quick-add-key", key.id, "cv25519", "encr", "never")
        ciphertext = key.gpg("--armor", "--encrypt", "--recipient", key.id, stdin=b"hunter2")
        yield str(keyring.home), ciphertext.decode()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pillar(tmp_path, gpg, seed):
    random, (home, ciphertext) = Random(seed), gpg
    files = random_pillars.tree(random, ciphertext)
    compiler = Compiler(tmp_path, files, gpg_keydir=home, **random_pillars.options(random))
    pillar_site.write(compiler.modules, {"pillar/random.py": random_pillars.EXT_PILLAR})
    # The same names have other texts in `dev`, which falls back to the files of `base`.
    editable = [name for name in files if name.endswith(".sls") and name != "top.sls"]
    dev = {name: random_pillars.sls(random) for name in random.sample(editable, 4)}
    pillar_site.write(tmp_path / "dev", {**dev, "lib/defaults.yaml": "name: dev-"})
    if seed % 2:
        compiler.opts["pillar_roots"]["dev"] = [str(tmp_path / "dev"), str(compiler.root)]
    hits = counter("templates")
    for number in range(4):
        override = random.choice([None, {"a": {"given": [number]}}])
        pillarenv = random.choice([None, *compiler.opts["pillar_roots"]])
        compiler.both(f"web{number}", pillar_override=override, pillarenv=pillarenv)
        if random.random() < 0.5:
            compiler.write({random.choice(editable): random_pillars.sls(random)})
        else:
            compiler.opts.update(random_pillars.options(random))
    compiler.ours(), compiler.ours()
    assert counter("templates") > hits


def test_gpg_decrypts_for_each_compile_and_its_output_is_not_kept(tmp_path, gpg):
    home, ciphertext = gpg
    sls = f"#!gpg|jinja -s|yaml\nsecret: {ciphertext}"
    files = {"top.sls": "#!yaml\nbase: {'*': [data]}", "data.sls": sls}
    compiler = Compiler(tmp_path, files, gpg_keydir=home)
    entries = counter("templates", "entries")
    assert compiler.both() == {"secret": "hunter2"}
    assert counter("templates", "entries") == entries


def test_salts_own_pillar_cache_keeps_each_minions_pillar(tmp_path):
    compiler = Compiler(tmp_path, one_sls("v: old-{{ grains.id }}"), pillar_cache=True)
    (tmp_path / "cache" / "pillar_cache").mkdir(parents=True)
    assert compiler.ours("web0") == {"v": "old-web0"}
    compiler.write(one_sls("v: new-{{ grains.id }}"))
    hits = counter("templates")
    assert compiler.ours("web0") == compiler.stock("web0") == {"v": "old-web0"}
    assert compiler.ours("web1") == compiler.stock("web1") == {"v": "new-web1"}
    assert counter("templates") > hits


def test_random_pillars_from_git_remotes(tmp_path):
    random = Random(0)
    repositories = [Repository(tmp_path / name, random_pillars.tree(random, None)) for name in "ab"]
    remotes = [f"master {repository.url}" for repository in repositories]
    pillars = Pillars(tmp_path, remotes, nodegroups={"odd": "minion"}, allow_undefined=True)
    for version in range(2):
        top = "base: {'*': [version, 's*', 'sub.*']}"
        repositories[0].commit({"top.sls": top, "version.sls": f"version: {{{{ {version} }}}}"})
        pillars.update()
        answers = []
        for parts in (["git_provider", "pillar"], ["git_provider"]):
            pillars.opts["hotpath"] = parts
            answers.append(pillars.compile())
        assert repr(answers[0]) == repr(answers[1])
        assert answers[0]["version"] == version


def random_data(random, made, depth=3):
    """Return a mapping, which may share containers with those that were `made` before it."""
    data = random.choice([dict, OrderedDict])()
    for key in random.sample("abc", random.randint(1, 3)):
        choice = random.random()
        if choice < 0.25 and made:
            data[key] = random.choice(made)
        elif choice < 0.75 and depth:
            data[key] = random_data(random, made, depth - 1)
        else:
            data[key] = random.choice([1, "x", [random.randrange(3), {"k": []}], ([],), {2}])
    made.append(data)
    return data


def shape(value, numbers):
    """Describe `value`, with a number for each container, so that sharing shows."""
    if not isinstance(value, (dict, list, tuple, set)):
        return value
    if id(value) in numbers:
        return f"container {numbers[id(value)]}"
    items = value.items() if isinstance(value, dict) else enumerate(value)
    numbers[id(value)] = len(numbers)
    return type(value), [(key, shape(item, numbers)) for key, item in items]


@pytest.mark.parametrize("merge_lists", [False, True])
def test_copying_only_what_was_merged_equals_copying_all(merge_lists):
    def merge_all(seed, copy_pillar):
        random, made, pillar, shapes = Random(seed), [], {}, []
        for _ in range(6):
            data = random_data(random, made if seed % 2 else [])
            pillar = copy_pillar(pillar, data)
            try:
                salt.utils.dictupdate.update(pillar, data, merge_lists=merge_lists)
            except RecursionError:  # Salt's merge can make a cycle out of shared mappings.
                break
            shapes.append(shape([pillar, made], {}))
        return shapes

    def ours(pillar, data):
        merges.next_data = data
        return merges.copy(pillar)

    for seed in range(150):
        merges = merging.Merges()
        assert merge_all(seed, ours) == merge_all(seed, lambda pillar, _: copy.deepcopy(pillar))


def test_a_copy_keeps_cycles_attributes_and_unusual_keys():
    cycle, marked = [], OrderedDict(a=[])
    marked.note = []
    cycle += [cycle, marked, {(1, 2): marked["a"]}]
    copied = copying.deepcopy(cycle)
    assert copied[0] is copied is not cycle
    assert copied[1].note == []
    assert copied[1].note is not marked.note
    assert copied[2][1, 2] is copied[1]["a"] is not marked["a"]
