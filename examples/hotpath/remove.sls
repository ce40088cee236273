# Undoes init.sls, and restarts the minion if that changed anything.
# While the top file lists init.sls, set the pillar hotpath_rollout:installed to false instead of
# applying this. Otherwise the next highstate installs the package again.

{%- from tpldir ~ "/map.jinja" import rollout, config_file, pip, restart_after_this_job with context %}

{%- if grains.kernel != "Linux" %}

hotpath-was-never-installed:
  test.nop

{%- else %}

{%- set needs = [rollout.stock_needs] if rollout.stock_needs is string else rollout.stock_needs or [] %}
{%- for package in needs %}

# Installs a package that stock Salt needs. If that fails, nothing is removed.
{{ ("hotpath-stock-needs-" ~ package) | json }}:
  cmd.run:
    - name: {{ (pip ~ " install " ~ package | quote) | json }}
    - unless: {{ (pip ~ " show --quiet " ~ package | quote) | json }}
    - shell: /bin/sh
    - umask: "022"
    - require_in:
      - file: hotpath-config-removed
{%- endfor %}

hotpath-config-removed:
  file.absent:
    - name: {{ config_file | json }}

hotpath-package-removed:
  cmd.run:
    - name: {{ (pip ~ " uninstall --yes saltext-hotpath") | json }}
    - onlyif: {{ (pip ~ " show --quiet saltext-hotpath") | json }}
    - shell: /bin/sh
    - require:
      - file: hotpath-config-removed

{{ restart_after_this_job("hotpath-restart-without", [{"file": "hotpath-config-removed"}, {"cmd": "hotpath-package-removed"}]) }}

{%- endif %}
