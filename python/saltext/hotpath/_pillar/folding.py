"""Finds out how a template's compiled code depends on its environment's filters and tests.

Jinja *folds* constants: it calls a filter or a test while compiling if all the arguments are
constants, and writes the result into the code. Such code can be reused only if the function is
known to be pure. We watch for those calls, and do not prevent them: a folded ``random_hash`` has
one value in every pass of a loop, and templates rely on that.
"""

from __future__ import annotations

from typing import Any

#: The functions whose result depends only on their arguments and on the settings in a template's
#: key, by the module that must define them. Salt replaces some of Jinja's under the same names.
_PURE = {
    "jinja2.filters": """
        abs capitalize center count d default dictsort first float format indent int join last
        length list lower max min replace reverse round safe sort string sum title trim unique upper
    """,
    "jinja2.tests": """
        boolean defined divisibleby even false float in integer iterable lower mapping none number
        odd sequence string true undefined upper
    """,
    "salt.utils.jinja": """
        json yaml load_json load_text tojson to_bool quote regex_escape regex_match
        regex_replace regex_search difference intersect union unique min max uuid
    """,
    "salt.utils.hashutils": "base64_decode base64_encode md5 sha1 sha256 sha512",
    "salt.utils.yamlencoding": "yaml_dquote yaml_encode yaml_squote",
}
_PURE_NAMES = {(module, name) for module, names in _PURE.items() for name in names.split()}
#: Jinja's ``length`` and ``abs`` are Python's own.
_PURE_BUILTINS = (len, abs)

#: The attribute of the environment, ``filters`` or ``tests``, and a name in it.
Lookup = tuple[str, str]


def describe(environment: Any, lookup: Lookup) -> object:
    """Return all that the compiler can learn from a filter or a test, short of an impure call."""
    table, name = lookup
    function = getattr(environment, table).get(name)
    if function is None:
        return None
    # A method is bound to its environment, which must not be kept.
    pure = getattr(function, "__func__", function) if _is_pure(name, function) else None
    return getattr(function, "jinja_pass_arg", None), pure


def _is_pure(name: str, function: object) -> bool:
    if any(function is builtin for builtin in _PURE_BUILTINS):
        return True
    # A wrapper has the ``__module__`` of the function that it wraps, but keeps its own globals.
    home = getattr(function, "__globals__", {}).get("__name__")
    if home == "jinja2.async_utils":
        home = function.__module__
    return (home, name) in _PURE_NAMES


class Observation:
    """Within a ``with`` block, records the use of an environment's filters and tests."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._tables = environment.filters, environment.tests
        self.lookups: set[Lookup] = set()
        self.is_reusable = True

    def __enter__(self) -> None:
        filters, tests = self._tables
        self._environment.filters = _Table(self, "filters", filters)
        self._environment.tests = _Table(self, "tests", tests)

    def __exit__(self, *_: object) -> None:
        self._stop()

    def give_up(self) -> None:
        """Mark the code as not reusable, and give the function that is called the real tables."""
        self.is_reusable = False
        self._stop()

    def _stop(self) -> None:
        self._environment.filters, self._environment.tests = self._tables


class _Table:
    """Stands in for ``environment.filters`` or ``environment.tests``."""

    def __init__(self, observation: Observation, attribute: str, functions: dict[str, Any]) -> None:
        self._observation = observation
        self._attribute = attribute
        self._functions = functions

    def __contains__(self, name: str) -> bool:
        self._observation.lookups.add((self._attribute, name))
        return name in self._functions

    def __getitem__(self, name: str) -> Any:
        self._observation.lookups.add((self._attribute, name))
        function = self._functions[name]
        if function is None or _is_pure(name, function):
            return function
        return _Impure(self._observation, function)

    def get(self, name: str, default: object = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


class _Impure:
    """Stands in for a function that is not known to be pure."""

    def __init__(self, observation: Observation, function: Any) -> None:
        self._observation = observation
        self._function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._observation.give_up()
        return self._function(*args, **kwargs)
