"""Random pillar trees and the master options to go with them, for comparing with stock."""

import json

EXT_PILLAR = """
def ext_pillar(minion_id, pillar, fails_for):
    if minion_id == fails_for:
        raise RuntimeError("told to fail")
    n = __context__["calls"] = __context__.get("calls", 0) + 1
    seen = sorted(map(str, pillar))
    return {"a": {"ext": [minion_id, __grains__["num_cpus"]]}, "seen": seen, "n": n}
"""

_KEYS = "abcd"
_VALUES = (
    "{{ grains['id'] }}",
    "{{ grains.num_cpus * 2 }}",
    "{{ grains.roles | json }}",
    "{{ opts.id | upper }}",
    "{{ 'text' | upper }}",
    "{{ 'text' | md5 }}",
    "{{ '192.0.2.1' | is_ip }}",
    "{{ [3, 1, 2] | sort | json }}",
    "{{ 7 is odd }}",
    "{{ (1 + 2) ~ 'x' }}",
    "{{ absent | default('none') }}",
    "{{ sls }}-{{ tplfile }}-{{ saltenv }}",
    "{{ salt['grains.get']('os_family') }}",
    "{{ salt['pillar.get']('n', 'unset') }}",
    "{{ salt['slsutil.merge']({'k': {'x': 1}}, {'k': {'y': grains.id}}) | json }}",
    "{{ site.name }}",
    "{{ greet(grains.id) }}",
    "[1, {k: [2]}, {{ grains.num_cpus }}]",
    "[x, y]",
    "~",
    "{}",
)
_HEADER = """\
{% from 'lib/map.jinja' import site with context %}
{% from 'lib/macros.jinja' import greet, known %}
"""
_LIBRARY = {
    "lib/map.jinja": (
        "{% import_yaml './defaults.yaml' as site %}\n"
        "{% do site.update(name=site.name ~ grains.id) %}\n"
    ),
    "lib/macros.jinja": (
        "{% set known = '[0]' | load_json %}\n"
        "{% macro greet(name) %}{% do known.append(name) %}hi-{{ known | join }}{% endmacro %}\n"
    ),
    "lib/parent.jinja": "inherited: {% block value %}x{% endblock %}-y\n\n",
    "lib/child.jinja": (
        "{% extends 'lib/parent.jinja' %}{% block value %}{{ super() ~ grains.id }}{% endblock %}"
    ),
    "lib/broken.jinja": "\n{% set x = grains.nothing.here %}\n",
}
_BLOCKS = (
    "loop: |\n  start\n  {% for n in range(2) %}\n  {{ n }}\n  {% endfor %}\n  end\n",
    "{% if grains.num_cpus > 2 %}\nbig: true\n{% endif %}\n",
    "{% load_yaml as inline %}\nk: {{ grains.id }}\n{% endload %}\ninline: {{ inline | json }}\n",
    "defaults: &shared {k: {x: 1}, l: [1]}\ne: *shared\nf: *shared\n",
    "e: {k: {y: {z: 1}}, l: [2]}\n",
    "f: {k: {y: {w: 2}}}\ne: {k: 3}\n",
    "{% do grains.roles.append(sls) %}{% do pillar.update(n=sls) %}\n",
    "{% do known.append(grains.id) %}known: {{ known | json }}\n",
    "{% include 'lib/child.jinja' %}\n",
)
_ERRORS = (
    "\nbad: {{ undefined_name }}\n",
    "bad: {{ {}.missing }}\n",
    "{% if %}\n",
    "bad: {{ 1 | no_such_filter }}\n",
    "bad: {{ 1 // (grains.num_cpus - 2) }}\n",
    "{% import 'lib/broken.jinja' as broken with context %}\n",
    "{% include 'lib/absent.jinja' %}\n",
    "bad: [unclosed\n",
    "twice: 1\ntwice: 2\n",
)
_TARGETS = (
    ("*", "glob"),
    ("web[01]", "glob"),
    ("web.*[23]", "pcre"),
    ("web1,web2", "list"),
    ("os_family:Debian", "grain"),
    ("roles:shard[12]", "grain_pcre"),
    ("G@os_family:RedHat or web0", "compound"),
    ("not L@web3 and G@roles:web", "compound"),
    ("odd", "nodegroup"),
    ("n:1", "pillar"),
    ("I@n:1 or N@odd", "compound"),
)
_OPTIONS = {
    "pillar_source_merging_strategy": (
        "smart",
        "smart",
        "recurse",
        "overwrite",
        "none",
        "aggregate",
    ),
    "pillar_merge_lists": (False, True),
    "pillar_includes_override_sls": (False, True),
    "pillar_safe_render_error": (False, False, True),
    "ext_pillar_first": (False, True),
    "renderer": ("jinja|yaml", "jinja|yaml", "jinja|yaml", "jinja|yamlex"),
    "allow_undefined": (False, False, True),
    "jinja_env": ({}, {"trim_blocks": True}),
    "jinja_sls_env": (
        {},
        {"trim_blocks": True, "lstrip_blocks": True},
        {"line_comment_prefix": "##", "keep_trailing_newline": True},
    ),
    "file_ignore_glob": ([], ["ignored"]),
    "ext_pillar": ([], [{"random": "web2"}], [{"random": "nobody"}, {"cmd_json": "echo {}"}]),
}


def options(random):
    chosen = {key: random.choice(values) for key, values in _OPTIONS.items()}
    return {**chosen, "nodegroups": {"odd": "L@web1,web3"}}


def tree(random, ciphertext):
    """Return the files of a pillar. `ciphertext` is an armoured OpenPGP message."""
    names = [f"{random.choice(['', 'sub.', 'ignored.'])}s{number}" for number in range(8)]
    files = {**_LIBRARY, "lib/defaults.yaml": f"name: site{random.randrange(3)}-\n"}
    for number, name in enumerate(names):
        path = name.replace(".", "/") + random.choice([".sls", "/init.sls"])
        files[path] = sls(random, names[number + 1 :], ciphertext)
    top = {}
    for target, kind in [_TARGETS[0], *random.sample(_TARGETS[1:], 4)]:
        listed = random.sample([*names, "sub.*", "ignored.*", "absent"], 3)
        top[target] = [{"match": kind}, {"ignore_missing": random.random() < 0.8}, *listed]
    return {**files, "top.sls": f"{{{{ saltenv }}}}: {json.dumps(top, indent=1)}\n"}


def sls(random, includable=(), ciphertext=None):
    kind = random.random()
    if kind < 0.1:
        data = "{'a': {'py': (__grains__['id'], {1})}, 'b': {'c': {}, 'd': __grains__['roles']}}"
        return f"#!py\ndef run():\n    return {data}\n"
    if kind < 0.2 and ciphertext:
        return f"#!jinja|yaml|gpg\nsecret: {json.dumps(ciphertext)}\nb: {{{{ grains.id }}}}\n"
    text = random.choice(["", "", '#jinja2: {"trim_blocks": true}\n', "#!jinja|jinja|yaml\n"])
    text += _HEADER + _mapping(random, "") + random.choice(_BLOCKS) + "note: x ## or a comment\n"
    if includable and random.random() < 0.5:
        included = random.choice(includable)
        entry = random.choice([included, {included: {"key": "a:b", "defaults": {"absent": 1}}}])
        text += f"include: [{json.dumps(entry, indent=1)}]\n"
    return text + (random.choice(_ERRORS) if random.random() < 0.15 else "")


def _mapping(random, indent):
    text = ""
    for key in random.sample(_KEYS, random.randint(1, 3)):
        is_nested = len(indent) < 6 and random.random() < 0.6
        value = (
            f"\n{_mapping(random, indent + '  ')}" if is_nested else f" {random.choice(_VALUES)}\n"
        )
        text += f"{indent}{key}:{value}"
    return text
