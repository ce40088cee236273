# Unit tests of alerts.yml. Run: promtool test rules alerts_test.yml
#
# Each test lists all the alerts that fire. So none may fire for the ids "well" and "blip", whose
# values are normal, just within a threshold, or bad for too short a time.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: daemons
    interval: 1m
    input_series:
      - {series: 'hotpath_daemon_up{id="ill"}', values: 1x10 0x10}
      - {series: 'hotpath_daemon_up{id="blip"}', values: 1x17 0x3}
      - {series: 'hotpath_daemon_last_seen_timestamp_seconds{id="ill"}', values: 0+60x10 600x10}
      - {series: 'hotpath_daemon_last_seen_timestamp_seconds{id="well"}', values: 0+60x20}
      - {series: 'hotpath_part_state{id="ill", state="stood_down"}', values: 1x20}
      - {series: 'hotpath_part_state{id="well", state="stood_down"}', values: 0x20}
      - {series: 'hotpath_part_state{id="well", state="off"}', values: 1x20}
      - {series: 'hotpath_client_timeouts_total{id="ill"}', values: 0+2x20}
      - {series: 'hotpath_client_requests_total{id="ill"}', values: 0+10x20}
      - {series: 'hotpath_client_timeouts_total{id="well"}', values: 0+2x20}
      - {series: 'hotpath_client_requests_total{id="well"}', values: 0+30x20}
      - {series: 'hotpath_client_timeouts_total{id="blip"}', values: 0x10 1x10}
      - {series: 'hotpath_client_requests_total{id="blip"}', values: 0x10 1x10}
    promql_expr_test:
      - expr: &firing count by (alertname, id) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{id="ill", alertname="HotpathDaemonDown"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathMetricsStale"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathPartStoodDown"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathRequestsTimingOut"}', value: 1}

  - name: a master under load
    interval: 1m
    input_series:
      - {series: 'hotpath_broker_up{id="ill"}', values: 0x20}
      - {series: 'hotpath_broker_up{id="blip"}', values: 1x19 0}
      - {series: 'hotpath_broker_overloaded{id="ill"}', values: 1x20}
      - {series: 'hotpath_broker_overloaded{id="blip"}', values: 0x17 1x3}
      - {series: 'hotpath_broker_recent_wait_seconds{id="ill"}', values: 55x20}
      - {series: 'hotpath_broker_recent_wait_seconds{id="well"}', values: 45x20}
      - {series: 'hotpath_broker_longest_run_seconds{id="ill"}', values: 0+60x20}
      - {series: 'hotpath_broker_longest_run_seconds{id="well"}', values: 25x20}
      - {series: 'hotpath_broker_refused_records_total{id="ill"}', values: 0x15 2x5}
      - {series: 'hotpath_broker_refused_records_total{id="well"}', values: 2x20}
      - {series: 'hotpath_broker_memory_bytes{id="ill"}', values: 90x20}
      - {series: 'hotpath_broker_memory_limit_bytes{id="ill"}', values: 100x20}
      - {series: 'hotpath_broker_memory_bytes{id="well"}', values: 70x20}
      - {series: 'hotpath_broker_memory_limit_bytes{id="well"}', values: 100x20}
      - {series: 'hotpath_events_slow_listeners{id="ill"}', values: 1x20}
      - {series: 'hotpath_events_slow_listeners{id="blip"}', values: 0x17 1x3}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{id="ill", alertname="HotpathBrokerDown"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathBrokerOverloaded"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathRequestsNearTimeout"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathWorkerStuck"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathRecordsLost"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathBrokerMemoryHigh"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathEventListenerSlow"}', value: 1}
    alert_rule_test:
      - alertname: HotpathWorkerStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {id: ill, severity: warning}
            exp_annotations:
              summary: A worker of ill has spent 10m 0s on one request.
              fix: salt-run hotpath.status names the worker, the minion and the command.

  - name: commands
    interval: 1m
    input_series:
      - {series: 'hotpath_broker_command_run_seconds_bucket{id="ill", command="_pillar", le="10.0"}', values: 0+80x20}
      - {series: 'hotpath_broker_command_run_seconds_bucket{id="ill", command="_pillar", le="30.0"}', values: 0+100x20}
      - {series: 'hotpath_broker_command_run_seconds_bucket{id="ill", command="_pillar", le="+Inf"}', values: 0+100x20}
      - {series: 'hotpath_broker_command_run_seconds_bucket{id="well", command="_pillar", le="10.0"}', values: 0+95x20}
      - {series: 'hotpath_broker_command_run_seconds_bucket{id="well", command="_pillar", le="30.0"}', values: 0+100x20}
      - {series: 'hotpath_broker_command_run_seconds_bucket{id="well", command="_pillar", le="+Inf"}', values: 0+100x20}
      - {series: 'hotpath_broker_command_errors_total{id="ill", command="_return"}', values: 0+10x20}
      - {series: 'hotpath_broker_command_run_seconds_count{id="ill", command="_return"}', values: 0+100x20}
      - {series: 'hotpath_broker_command_errors_total{id="well", command="_return"}', values: 0+4x20}
      - {series: 'hotpath_broker_command_run_seconds_count{id="well", command="_return"}', values: 0+100x20}
      - {series: 'hotpath_broker_command_errors_total{id="well", command="unreadable"}', values: 0x10 500x10}
      - {series: 'hotpath_broker_command_run_seconds_count{id="well", command="unreadable"}', values: 0x10 500x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{id="ill", alertname="HotpathPillarSlow"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathRequestsFailing"}', value: 1}

  - name: git
    interval: 1m
    input_series:
      - {series: 'hotpath_git_remote_failing{id="ill", daemon="master", role="gitfs"}', values: 1x70}
      - {series: 'hotpath_git_remote_last_success_timestamp_seconds{id="ill", daemon="master", role="gitfs"}', values: 0x70}
      - {series: 'hotpath_git_remote_failing{id="locked", daemon="master", role="gitfs"}', values: 0x70}
      - {series: 'hotpath_git_remote_last_success_timestamp_seconds{id="locked", daemon="master", role="gitfs"}', values: 0x70}
      - {series: 'hotpath_git_remote_last_success_timestamp_seconds{id="well", daemon="master", role="gitfs"}', values: 0+60x70}
      - {series: 'hotpath_git_remote_last_success_timestamp_seconds{id="well", daemon="master", role="winrepo"}', values: 0x70}
      - {series: 'hotpath_git_remote_failing{id="blip"}', values: 0x64 1x6}
      - {series: 'hotpath_git_remote_refused_refs{id="ill"}', values: 0x69 1}
      - {series: 'hotpath_git_remote_refused_refs{id="well"}', values: 0x70}
      - {series: 'hotpath_git_lock_age_seconds{id="locked"}', values: 0+60x70}
      - {series: 'hotpath_git_lock_age_seconds{id="well"}', values: 5x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{id="ill", alertname="HotpathGitRemoteFailing"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathGitSignatureRefused"}', value: 1}
          - {labels: '{id="locked", alertname="HotpathGitRemoteStale"}', value: 1}
          - {labels: '{id="locked", alertname="HotpathGitLockOld"}', value: 1}

  - name: beacons
    interval: 1m
    input_series:
      - {series: 'hotpath_beacon_healthy{id="ill"}', values: 0x20}
      - {series: 'hotpath_beacon_healthy{id="blip"}', values: 1x17 0x3}
      - {series: 'hotpath_beacon_stalled{id="ill"}', values: 1x20}
      - {series: 'hotpath_beacon_stalled{id="blip"}', values: 0x19 1}
      - {series: 'hotpath_beacon_limit_hits_total{id="ill"}', values: 0+60x20}
      - {series: 'hotpath_beacon_limit_hits_total{id="well"}', values: 0+60x10 600x10}
      - {series: 'hotpath_beacon_overflows_total{id="ill"}', values: 0x15 1x5}
      - {series: 'hotpath_beacon_overflows_total{id="well"}', values: 1x20}
      - {series: 'hotpath_beacon_backlog_events{id="ill"}', values: 60x20}
      - {series: 'hotpath_beacon_backlog_limit_events{id="ill"}', values: 100x20}
      - {series: 'hotpath_beacon_backlog_events{id="well"}', values: 40x20}
      - {series: 'hotpath_beacon_backlog_limit_events{id="well"}', values: 100x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{id="ill", alertname="HotpathBeaconBroken"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathBeaconStalled"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathBeaconUnwatched"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathBeaconLostEvents"}', value: 1}
          - {labels: '{id="ill", alertname="HotpathBeaconBacklogHigh"}', value: 1}
