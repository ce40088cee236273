# Prometheus alert rules for saltext-hotpath. List this file under rule_files in prometheus.yml.
#
# They assume that each daemon writes its metrics once a minute, as docs/monitoring.md shows.
# After changing a threshold, run: promtool test rules alerts_test.yml
groups:
  - name: hotpath-daemons
    rules:
      - alert: HotpathDaemonDown
        expr: hotpath_daemon_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.daemon }} {{ $labels.id }} is not running."
          fix: Start it. Its log or dmesg may say why it ended.

      # A daemon that writes its own metrics cannot report its death: its last file stays in place.
      - alert: HotpathMetricsStale
        expr: time() - hotpath_daemon_last_seen_timestamp_seconds > 300
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.daemon }} {{ $labels.id }} has stopped writing its metrics."
          fix: Check that it runs, and that its schedule can write the textfile.

      - alert: HotpathPartStoodDown
        expr: hotpath_part_state{state="stood_down"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Stock Salt runs in place of {{ $labels.part }} on {{ $labels.id }}."
          fix: hotpath.doctor says why.

      - alert: HotpathRequestsTimingOut
        expr: |
          increase(hotpath_client_timeouts_total[15m]) >= 3
            and increase(hotpath_client_timeouts_total[15m])
              > 0.1 * increase(hotpath_client_requests_total[15m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the requests of {{ $labels.id }} time out."
          fix: Check the network, and run salt-run hotpath.doctor on the master.

  - name: hotpath-master
    rules:
      - alert: HotpathBrokerDown
        expr: hotpath_broker_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The request broker of {{ $labels.id }} is dead or stalled."
          fix: Restart salt-master.

      - alert: HotpathBrokerOverloaded
        expr: hotpath_broker_overloaded == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests queue up at {{ $labels.id }}."
          fix: salt-run hotpath.doctor names the commands and the minions that cause it.

      # Minions give up after request_channel_timeout, which is 60 seconds by default.
      - alert: HotpathRequestsNearTimeout
        expr: hotpath_broker_recent_wait_seconds > 48
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Requests wait {{ $value | humanizeDuration }} for a worker of {{ $labels.id }}."
          fix: salt-run hotpath.doctor names the commands and the minions that cause it.

      - alert: HotpathWorkerStuck
        expr: hotpath_broker_longest_run_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.id }} has spent {{ $value | humanizeDuration }} on one request."
          fix: salt-run hotpath.status names the worker, the minion and the command.

      - alert: HotpathPillarSlow
        expr: |
          histogram_quantile(0.9, rate(hotpath_broker_command_run_seconds_bucket{command="_pillar"}[15m])) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the pillars of {{ $labels.id }} take over 10 seconds."
          fix: salt-run hotpath.status names the slowest, and the SLS file or the ext_pillar.

      # Each key rotation makes some requests unreadable, and any stranger can send an unknown command.
      - alert: HotpathRequestsFailing
        expr: |
          increase(hotpath_broker_command_errors_total{command!~"unreadable|other"}[15m]) >= 5
            and increase(hotpath_broker_command_errors_total[15m])
              > 0.05 * increase(hotpath_broker_command_run_seconds_count[15m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the {{ $labels.command }} requests to {{ $labels.id }} fail."
          fix: The master's log has the errors.

      - alert: HotpathRecordsLost
        expr: increase(hotpath_broker_refused_records_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.id }} have refused returns or events."
          fix: The master's log has the cause.

      - alert: HotpathBrokerMemoryHigh
        expr: hotpath_broker_memory_bytes > 0.8 * hotpath_broker_memory_limit_bytes
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The request broker of {{ $labels.id }} is near its memory limit."
          fix: Raise hotpath_broker_memory_mb, and restart the master.

      - alert: HotpathEventListenerSlow
        expr: hotpath_events_slow_listeners > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A listener on the event bus of {{ $labels.id }} is behind."
          fix: salt-run hotpath.doctor names its process.

  - name: hotpath-git
    rules:
      - alert: HotpathGitRemoteFailing
        expr: hotpath_git_remote_failing == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.id }} cannot update the {{ $labels.role }} remote {{ $labels.remote }}."
          fix: hotpath.doctor has the error, and advice for its cause.

      # Raise the hour if your update intervals are longer. winrepo is updated only on request.
      - alert: HotpathGitRemoteStale
        expr: |
          time() - hotpath_git_remote_last_success_timestamp_seconds{daemon="master", role!="winrepo"} > 3600
            unless hotpath_git_remote_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.id }} has not updated {{ $labels.remote }} for an hour."
          fix: Look for a lock in salt-run hotpath.status.

      - alert: HotpathGitSignatureRefused
        expr: hotpath_git_remote_refused_refs > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.remote }} has commits with no trusted signature."
          fix: hotpath.doctor names them. Find out who pushed them.

      - alert: HotpathGitLockOld
        expr: hotpath_git_lock_age_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.type }} lock of {{ $labels.remote }} on {{ $labels.id }} is an hour old."
          fix: hotpath.doctor says who holds it, and how to clear it.

  - name: hotpath-beacons
    rules:
      - alert: HotpathBeaconBroken
        expr: hotpath_beacon_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The beacon {{ $labels.beacon }} on {{ $labels.id }} is invalid, fails or skips a path."
          fix: hotpath.doctor on that minion names the cause.

      - alert: HotpathBeaconStalled
        expr: hotpath_beacon_stalled == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The beacon {{ $labels.beacon }} on {{ $labels.id }} makes no progress."
          fix: Look for a mount that hangs. The minion's log names the path.

      - alert: HotpathBeaconUnwatched
        expr: increase(hotpath_beacon_limit_hits_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The kernel refuses the beacon {{ $labels.beacon }} on {{ $labels.id }} its watches."
          fix: Raise the sysctl fs.inotify.max_user_watches or max_user_instances.

      - alert: HotpathBeaconLostEvents
        expr: increase(hotpath_beacon_overflows_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The beacon {{ $labels.beacon }} on {{ $labels.id }} has lost events."
          fix: The minion's log has the cause.

      - alert: HotpathBeaconBacklogHigh
        expr: hotpath_beacon_backlog_events > 0.5 * hotpath_beacon_backlog_limit_events
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The backlog of the beacon {{ $labels.beacon }} on {{ $labels.id }} is over half full."
          fix: Check that the master takes events.
