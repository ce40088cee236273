"""Has the Jinja environments of a pillar compile reuse compiled templates.

Salt builds an environment for each file, and hands it to its own extension. Jinja is not patched.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks._shape import UnknownShapeError, require
from saltext.hotpath._pillar import scope, templates

#: The series whose compiler has been reviewed for what its output depends on.
_JINJA_SERIES = "3.1."


def wrap(module: ModuleType) -> None:
    stock = require(module.SerializerExtension, "__init__", "self", "environment")
    version = module.jinja2.__version__
    if not version.startswith(_JINJA_SERIES):
        raise UnknownShapeError(f"it uses Jinja {version}, not {_JINJA_SERIES}x")

    @functools.wraps(stock)
    def init(self: Any, environment: Any) -> None:
        stock(self, environment)
        if scope.is_active():
            templates.adopt(environment)

    module.SerializerExtension.__init__ = init
