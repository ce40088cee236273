"""``ci/check_layers.py`` finds cycles and upward imports, however the import is written."""

import pytest

from ci import check_layers, imports

LAYERS = {"": (". top", "left right", "bottom")}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def rust_problems(root, files):
    empty = dict.fromkeys(("lib.rs", "top.rs", "left/mod.rs", "right.rs", "bottom.rs"), "")
    found = imports.of_rust(write(root, empty | files))
    return list(check_layers.violations(found, LAYERS, index_may_cycle=True))


def python_problems(root, files):
    empty = dict.fromkeys(
        ("__init__.py", "top.py", "left/__init__.py", "right.py", "bottom.py"), ""
    )
    found = imports.of_python(write(root, empty | files))
    return list(check_layers.violations(found, LAYERS, index_may_cycle=False))


@pytest.mark.parametrize(
    "code",
    [
        "use crate::top::Item;",
        "use super::top::Item;",
        "use crate::{bottom::Other, top::{self, Item as Renamed}};",
        "pub use crate::top::*;",
        "fn call() { crate::top::function(); }",
    ],
)
def test_an_upward_import_in_rust(tmp_path, code):
    (problem,) = rust_problems(tmp_path, {"right.rs": code})
    assert problem.endswith("right.rs imports top, but top is not below right")


@pytest.mark.parametrize(
    "code",
    [
        "use crate::bottom::Item;",
        "use std::top::Item;",
        "/// See [`crate::top`].",
        'const TEXT: &str = "crate::top";',
        "#[cfg(test)]\nmod tests {\n    use crate::top::Item;\n}",
    ],
)
def test_what_is_no_upward_import_in_rust(tmp_path, code):
    assert rust_problems(tmp_path, {"right.rs": code}) == []


def test_a_rust_cycle_through_a_reexport(tmp_path):
    files = {
        "left/mod.rs": "mod one;\nmod two;\npub use one::One;",
        "left/one.rs": "use super::two::Two;",
        "left/two.rs": "use super::One;",
    }
    (problem,) = rust_problems(tmp_path, files)
    assert problem.startswith("left/ has an import cycle")


@pytest.mark.parametrize(
    "code",
    [
        "import saltext.hotpath.top",
        "from saltext.hotpath import top",
        "from saltext.hotpath.top import item",
        "from . import top",
        "def call():\n    from .top import item",
        "importlib.import_module('saltext.hotpath.top')",
    ],
)
def test_an_upward_import_in_python(tmp_path, code):
    (problem,) = python_problems(tmp_path, {"right.py": code})
    assert problem.endswith("right.py imports top, but top is not below right")


def test_a_downward_import_in_python(tmp_path):
    assert python_problems(tmp_path, {"left/one.py": "from .. import bottom"}) == []


def test_a_python_cycle(tmp_path):
    files = {"left/one.py": "from . import two", "left/two.py": "from .one import item"}
    (problem,) = python_problems(tmp_path, files)
    assert problem.startswith("left/ has an import cycle")


def test_entries_of_one_layer_may_not_import_each_other(tmp_path):
    (problem,) = python_problems(tmp_path, {"right.py": "from . import left"})
    assert problem.endswith("left is not below right")


def test_a_new_entry_needs_a_layer(tmp_path):
    (problem,) = python_problems(tmp_path, {"new.py": "from . import bottom"})
    assert "new has no layer" in problem
