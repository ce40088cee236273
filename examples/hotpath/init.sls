# Installs saltext-hotpath, turns it on, and restarts the minion if either changed anything.
# Put the wheels in a folder named wheels, beside this file.
# With the pillar hotpath_rollout:installed set to false, it applies remove.sls instead.

{%- from tpldir ~ "/map.jinja" import rollout, config_file, pip, restart_after_this_job with context %}

{%- set prefix = tpldir ~ "/wheels/saltext_hotpath-" ~ (rollout.version ~ "-" if rollout.version else "") %}
{%- set suffix = "_" ~ grains.cpuarch ~ ".whl" %}
{%- set wheels = [] %}
{%- for path in salt["cp.list_master"](saltenv, tpldir ~ "/wheels") %}
{%-   do wheels.append(path) if path.startswith(prefix) and path.endswith(suffix) %}
{%- endfor %}

{%- if grains.kernel != "Linux" %}

hotpath-is-for-linux:
  test.nop

{%- elif not rollout.installed | to_bool %}

include:
  - .remove

{%- elif rollout.config is not mapping %}

# The minion would not start with a config file that is not a mapping.
hotpath-config:
  test.fail_without_changes:
    - name: "The pillar hotpath_rollout:config must be a mapping, such as {hotpath: [beacons]}."

{%- elif wheels | length != 1 %}

hotpath-wheel:
  test.fail_without_changes:
    - name: >-
        salt://{{ prefix }}*{{ suffix }} must match one file, and matches {{ wheels | join(", ") or "none" }}.
        {%- if wheels %} Choose with the pillar hotpath_rollout:version.{% endif %}

{%- else %}

{%- set wheel = salt["cp.cache_file"]("salt://" ~ wheels[0], saltenv) %}
{%- set hash = "sha256=" ~ salt["file.get_hash"](wheel, "sha256") %}
{%- set install = pip ~ " install --no-index --no-deps" %}
{%- set url = ("file://" ~ wheel | urlencode ~ "#" ~ hash) | quote %}
{#- This import fails if any file of the package is missing or damaged. #}
{%- set verify = grains.pythonexecutable | quote ~ " -c 'import saltext.hotpath._native'" %}

# pip records the hash that is in the URL. So this state runs again when the wheel changes, even at
# the same version, and when a Salt upgrade brings a new Python with an empty extras folder.
#
# If another saltext package is installed, the salt-pip of Salt 3006.6 reports success but installs
# none of our code. The script then installs into a temporary folder and copies the code from there.
# (--upgrade would delete the other package.)
hotpath-package:
  cmd.run:
    - name: |
        set -e
        {{ install }} --force-reinstall {{ url }}
        if ! {{ verify }} 2>/dev/null; then
          extras=$({{ pip }} show saltext-hotpath | sed -n 's/^Location: //p')
          staging=$(mktemp -d)
          trap 'rm -rf "$staging"' EXIT
          {{ install }} --ignore-installed --target="$staging" {{ url }}
          cp -Rp "$staging/saltext/hotpath" "${extras:?}/saltext/"
          {{ verify }}
        fi
    - unless: {{ (pip ~ " freeze | grep -qF " ~ hash ~ " && " ~ verify) | json }}
    - shell: /bin/sh
    - umask: "022"

hotpath-config:
  file.serialize:
    - name: {{ config_file | json }}
    - dataset: {{ rollout.config | json }}
    - serializer: yaml
    - makedirs: true
    - require:
      - cmd: hotpath-package

{{ restart_after_this_job("hotpath-restart", [{"cmd": "hotpath-package"}, {"file": "hotpath-config"}]) }}

{%- endif %}
