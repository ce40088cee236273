"""A pillar as a site would write it: Jinja, map files, and a top file that matches on grains."""

from tests.support.git import Repository

_MATCHES = (
    ("'*'", None),
    ("'kernel:Linux'", "grain"),
    ("'G@env:prod and web*'", "compound"),
    ("'roles:web'", "grain"),
    ("'G@os_family:Debian or G@os_family:RedHat'", "compound"),
    ("'web*'", None),
)
_NO_MATCH = "  'G@roles:db and not web*':\n    - match: compound\n    - absent\n"

_MAP = """\
{% import_yaml 'NAME/defaults.yaml' as defaults %}
{% set by_family = salt['grains.filter_by']({
    'Debian': {'package': 'NAME-server', 'config': '/etc/NAME/NAME.conf'},
    'RedHat': {'package': 'NAME', 'config': '/etc/NAME.conf'},
}, grain='os_family', default='Debian') %}
{% set settings = defaults %}
{% do settings.update(by_family) %}
"""
_DEFAULTS = "port: 8000\nuser: NAME\nlimits: {files: 4096, processes: 512}\n"
_SLS = """\
{% from 'GROUP/map.jinja' import settings with context %}
{% set host = grains['id'].split('.')[0] %}
NAME:
  package: {{ settings.package }}
  config: {{ settings.config }}
  port: {{ settings.port + NUMBER }}
  host: {{ host | upper }}
  workers: {{ grains.get('num_cpus', 1) * 2 }}
  limits: {{ settings.limits | json }}
  {% if grains['env'] == 'prod' %}
  log_level: warning
  {% else %}
  log_level: debug
  {% endif %}
  users:
  {% for user in ['deploy', 'backup', 'monitor'] %}
    {{ user }}:
      uid: {{ 2000 + loop.index }}
      home: /home/{{ user }}
  {% endfor %}
shared:
  NAME: {{ grains['roles'] | join(',') }}
"""


def files(count, prefix="app"):
    """Return the files of a pillar of `count` SLS, all of which match `grains`."""
    names = [f"{prefix}{number}" for number in range(count)]
    tree, top = {}, "base:\n"
    for number, name in enumerate(names):
        group = f"{prefix}_group{number // 6}"
        tree[f"{group}/map.jinja"] = _MAP.replace("NAME", group)
        tree[f"{group}/defaults.yaml"] = _DEFAULTS.replace("NAME", group)
        sls = _SLS.replace("GROUP", group).replace("NAME", name)
        tree[f"{name}.sls"] = sls.replace("NUMBER", str(number))
    for first, (target, kind) in enumerate(_MATCHES):
        entries = [f"match: {kind}"] * bool(kind) + names[first :: len(_MATCHES)]
        top += f"  {target}:\n" + "".join(f"    - {entry}\n" for entry in entries)
    return {**tree, "top.sls": top + _NO_MATCH}


def grains(minion_id, number):
    """Return about as many grains as a real minion has."""
    return {
        "id": minion_id,
        "kernel": "Linux",
        "os_family": ("Debian", "RedHat")[number % 2],
        "env": "prod",
        "roles": ["web", f"shard{number % 7}"],
        "num_cpus": 1 + number % 8,
        "cpu_flags": [f"flag{flag}" for flag in range(100)],
        "ip_interfaces": {"lo": ["127.0.0.1", "::1"], "eth0": [f"192.0.2.{number % 250}"]},
        **{f"fact{fact}": f"value {fact}" for fact in range(70)},
    }


def write(folder, tree):
    for name, text in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def config(folder, count, remotes):
    """Write a pillar of `count` SLS, divided among `remotes` if any, and return its config."""
    if not remotes:
        write(folder, files(count))
        return {"pillar_roots": {"base": [str(folder)]}}
    trees = {f"team{n}": files(count // remotes, f"team{n}_app") for n in range(remotes)}
    urls = [f"master {Repository(folder / name, tree).url}" for name, tree in trees.items()]
    return {"ext_pillar": [{"git": urls}]}
