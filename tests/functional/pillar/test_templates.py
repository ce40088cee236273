"""Nothing that can differ between compiles is frozen into a cached template."""

import itertools
import sys

import jinja2
import pytest
import salt.utils.templates
from salt.utils.decorators.jinja import JinjaFilter, JinjaTest

from tests.support import pillar_site
from tests.support.pillars import Compiler, counter, one_sls


@pytest.fixture
def register(monkeypatch):
    """Return a function that adds a filter or a test, as an extension of Salt's would."""
    tables = {"filter": JinjaFilter.salt_jinja_filters, "test": JinjaTest.salt_jinja_tests}
    return lambda name, function, kind="filter": monkeypatch.setitem(tables[kind], name, function)


def test_a_sites_files_are_compiled_once(tmp_path):
    constants = (
        "{{ ['b', 'a'] | sort | join(',') | upper }} {{ 'x' | yaml_encode }} {{ [1] | json }}"
    )
    files = pillar_site.files(6)
    files["app0.sls"] += f"constants: {constants}\n"
    compiler = Compiler(tmp_path, files)
    compiler.ours()
    misses = counter("templates", "misses")
    assert compiler.both("web1")["app0"]["host"] == "WEB1"
    assert counter("templates", "misses") == misses


def test_each_minion_gets_its_own_random_hash_which_is_one_within_a_loop(tmp_path):
    sls = "passwords:\n{% for _ in 'ab' %}\n- x{{ 9999999999 | random_hash }}\n{% endfor %}\n"
    compiler = Compiler(tmp_path, one_sls(sls))
    assert len(set(compiler.stock()["passwords"])) == 1
    pairs = [compiler.ours(f"web{number}")["passwords"] for number in range(3)]
    assert [len(set(pair)) for pair in pairs] == [1, 1, 1]
    assert len({pair[0] for pair in pairs}) == 3


@pytest.mark.parametrize(
    ("name", "sls"),
    [
        ("tick", "v: {{ 0 | tick }}"),
        ("upper", "v: {{ 0 | upper }}"),
        ("tick", "{% set v = [0 | tick | int + 1][0] %}v: {{ v }}"),
        ("tick", "v: {{ grains.get('absent', 0 | tick) }}"),
        ("tick", "v: {{ [0] | map('tick') | first }}"),
        ("tick", "v: {{ 'odd' if 0 is ticks else 'even' }}"),
        ("tick", "{% from 'lib.jinja' import v %}v: {{ v }}"),
        ("tick", "{% autoescape 0 is ticks %}v: x{{ '<' }}{% endautoescape %}"),
    ],
)
def test_an_unknown_function_is_called_exactly_as_on_stock(tmp_path, register, name, sls):
    def three_compiles(compile_):
        ticks = itertools.count()
        register(name, lambda _: next(ticks))
        register("ticks", lambda _: next(ticks) % 3 == 1, "test")
        return [compile_()["v"] for _ in range(3)], next(ticks)

    compiler = Compiler(tmp_path, one_sls(sls, **{"lib.jinja": "{% set v = 0 | tick %}"}))
    assert three_compiles(compiler.ours) == three_compiles(compiler.stock)


def test_a_filter_that_is_replaced_or_removed_counts_at_once(tmp_path, register):
    compiler = Compiler(tmp_path, one_sls("a: {{ grains.id | own }}\nb: {{ 'x' | upper }}"))
    register("own", lambda value: value)
    assert compiler.both() == {"a": "web0", "b": "X"}
    register("own", jinja2.pass_context(lambda context, _value: context["sls"]))
    assert compiler.both() == {"a": "data", "b": "X"}
    register("upper", lambda _value: "other")
    assert compiler.both() == {"a": "data", "b": "other"}
    register("own", None)
    assert "No filter named 'own'" in compiler.both()["_errors"][0]


def test_a_filter_can_compile_in_the_environment_and_in_an_overlay(tmp_path, register):
    @jinja2.pass_environment
    def render(environment, text):
        assert type(environment.filters) is dict
        overlay = environment.overlay(variable_start_string="<<")
        return "-".join(each.from_string(text).render() for each in (environment, overlay))

    register("render", render)
    compiler = Compiler(tmp_path, one_sls("v: {{ 'x<< 1 }}' | render }}"))
    assert compiler.both() == compiler.both() == {"v": "x<< 1 }}-x1"}


def test_the_same_text_under_other_settings_or_another_name_is_another_template(tmp_path):
    broken = "\n{{ grains.absent.x }}"
    sls = "{% if grains.id != 'web0' %}{% include grains.id %}{% endif %}v: x{{ {}.absent }}"
    compiler = Compiler(tmp_path, one_sls(sls, web1=broken, web2=broken), allow_undefined=True)
    assert compiler.both() == {"v": "x"}
    for minion in ("web1", "web2"):
        assert f"{compiler.root}/{minion}" in compiler.both(minion)["_errors"][0]
    compiler.opts["allow_undefined"] = False
    assert "absent" in compiler.both()["_errors"][0]


@pytest.mark.parametrize("setting", [[1], None, ""])
def test_a_bad_jinja_setting_is_an_error(tmp_path, setting):
    compiler = Compiler(tmp_path, one_sls("v: 1"), jinja_sls_env={"newline_sequence": setting})
    assert "newline_sequence" in compiler.both()["_errors"][0]


def test_an_error_of_pythons_compiler_reads_as_on_stock(tmp_path):
    compiler = Compiler(tmp_path, one_sls("{% break %}"))
    (ours,), (stock,) = compiler.ours()["_errors"], compiler.stock()["_errors"]
    assert "'break' outside loop" in ours
    # Before 3.11, a function cannot take itself out of a traceback.
    assert ours == stock or sys.version_info < (3, 11)


def test_rendered_text_is_not_cached(tmp_path):
    sls = "#!jinja|jinja|yaml\na: {{ grains.id }}\n"
    sls += "b: {{ salt['slsutil.renderer'](string=grains.id) }}"
    compiler = Compiler(tmp_path, one_sls(sls))
    compiler.ours()
    entries = counter("templates", "entries")
    assert compiler.both("web1") == {"a": "web1", "b": "web1"}
    assert counter("templates", "entries") == entries


def test_a_template_outside_a_compile_gets_jinjas_own_environment(tmp_path, register):
    compiler = Compiler(tmp_path, one_sls("v: 1"))
    compiler.ours()
    register("kind", jinja2.pass_environment(lambda environment, _: type(environment).__module__))
    context = {"opts": {**compiler.opts, "hotpath": True}, "saltenv": None}
    assert salt.utils.templates.render_jinja_tmpl("{{ 0 | kind }}", context) == "jinja2.sandbox"
