"""This Salt with some files patched under the same version number, as a distribution does."""

import ast
import importlib.util
import os
import py_compile
from pathlib import Path

#: Puts the edited files ahead of Salt's on its path. The unedited files stay where they are, so
#: their cached bytecode is still used.
_SITECUSTOMIZE = """
import importlib, multiprocessing, os
# As in Salt's programs. With another method, importing Salt starts a Python that runs this again.
multiprocessing.set_start_method("fork")
for name in ("salt", "salt.utils"):
    folder = os.path.join(os.path.dirname(__file__), "edited", *name.split(".")[1:])
    importlib.import_module(name).__path__.insert(0, folder)
"""


class EditedSalt:
    """Only a module that is a file directly in ``salt`` or ``salt.utils`` can be edited."""

    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "edited" / "utils").mkdir(parents=True)
        (self.folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        #: The environment in which a program runs the edited Salt.
        self.env = {"PYTHONPATH": f"{self.folder}:{os.environ['PYTHONPATH']}"}

    def file(self, module):
        """Return the editable copy of `module`."""
        path = self.folder.joinpath("edited", *module.split(".")[1:]).with_suffix(".py")
        if not path.exists():
            path.write_bytes(Path(importlib.util.find_spec(module).origin).read_bytes())
        return path

    def insert(self, module, name, line="checked = True"):
        insert(self.file(module), name, line)

    def drop_source(self, module):
        """Leave only the bytecode of `module`."""
        source = self.file(module)
        py_compile.compile(source, source.with_suffix(".pyc"), doraise=True)
        source.unlink()

    def at_start(self, code):
        """Run `code` in each program before Salt does anything."""
        with (self.folder / "sitecustomize.py").open("a") as file:
            file.write(f"{code}\n")


def insert(path, name, line):
    """Put `line` into the function or class `name` of a file, after the docstring."""
    node = ast.parse(path.read_bytes())
    for piece in name.split("."):
        node = next(child for child in node.body if getattr(child, "name", None) == piece)
    first = node.body[1 if ast.get_docstring(node) else 0]
    number = min(statement.lineno for statement in [first, *getattr(first, "decorator_list", ())])
    lines = path.read_text().split("\n")
    lines.insert(number - 1, " " * first.col_offset + line)
    path.write_text("\n".join(lines))
