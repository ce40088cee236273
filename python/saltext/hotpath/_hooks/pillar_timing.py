"""Times each pillar compile on a master, by SLS file and by ext_pillar."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require

if TYPE_CHECKING:
    from saltext.hotpath._pillar.timing import Timer

_RENDER_PARAMETERS = (
    *("template", "renderers", "default", "blacklist", "whitelist"),
    *("saltenv", "sls", "input_data", "context", "kwargs"),
)


def wrap(module: ModuleType) -> None:
    cls = module.Pillar
    stock_compile = require(cls, "compile_pillar", "self", "ext")
    stock_external = require(cls, "_external_pillar_data", "self", "pillar", "val", "key")
    stock_decrypt = require(cls, "decrypt_pillar", "self", "pillar")
    stock_render = require(module, "compile_template", *_RENDER_PARAMETERS)

    @functools.wraps(stock_compile)
    def compile_pillar(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A compile inside another, as git_pillar's are, adds its steps to the outer one.
        if _timer() or self.opts.get("__role") == "minion" or not parts.is_on("pillar", self.opts):
            return stock_compile(self, *args, **kwargs)
        from saltext.hotpath._pillar import timing

        with timing.compiling(self.opts, self.minion_id):
            return stock_compile(self, *args, **kwargs)

    @functools.wraps(stock_external)
    def _external_pillar_data(self: Any, pillar: Any, val: Any, key: Any) -> Any:
        if not (timer := _timer()):
            return stock_external(self, pillar, val, key)
        with timer.step("ext_pillar", _entry_name(self.opts["ext_pillar"], key, val)):
            return stock_external(self, pillar, val, key)

    @functools.wraps(stock_decrypt)
    def decrypt_pillar(self: Any, pillar: Any) -> Any:
        if not (timer := _timer()):
            return stock_decrypt(self, pillar)
        with timer.step("decrypt"):
            return stock_decrypt(self, pillar)

    @functools.wraps(stock_render)
    def compile_template(template: Any, *args: Any, **kwargs: Any) -> Any:
        if not (timer := _timer()):
            return stock_render(template, *args, **kwargs)
        # Salt renders a top file without an SLS name.
        sls = dict(zip(_RENDER_PARAMETERS[1:], args)).get("sls", kwargs.get("sls"))
        with timer.step("sls" if sls else "top", str(sls) if sls else None, str(template)):
            return stock_render(template, *args, **kwargs)

    cls.compile_pillar = compile_pillar
    cls._external_pillar_data = _external_pillar_data
    cls.decrypt_pillar = decrypt_pillar
    vars(module)["compile_template"] = compile_template


def _timer() -> Timer | None:
    """Return the current compile's timer, without importing the part where it is off."""
    timing = sys.modules.get("saltext.hotpath._pillar.timing")
    return timing.current() if timing else None


def _entry_name(entries: Any, key: object, arguments: object) -> str:
    """Name an entry of ``ext_pillar``. Its arguments may be secret, so namesakes get a number."""
    namesakes = [entry[key] for entry in entries if isinstance(entry, Mapping) and key in entry]
    if len(namesakes) > 1 and arguments in namesakes:
        return f"{key} #{namesakes.index(arguments) + 1}"
    return str(key)
