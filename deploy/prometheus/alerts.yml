# docs/deploying.md lists these alerts, and alerts.test.yml tests them.
groups:
  - name: riprap
    rules:
      - alert: RiprapDown
        expr: up{job="riprap"} == 0 or absent(up{job="riprap"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A replica of riprap cannot be scraped, or none is known. See whether it runs, and read its log.

      - alert: RiprapPostgresUnreachable
        expr: min by (cluster) (riprap_postgres_up) == 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: riprap cannot reach {{ $labels.cluster }}. The status page has the error.

      - alert: RiprapBrokerUnreachable
        expr: min(riprap_amqp_up) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: riprap cannot reach a broker. The status page has the error.

      - alert: RiprapParkingFails
        expr: sum by (vhost, queue) (increase(riprap_amqp_queue_parking_failures_total[5m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Failed messages of {{ $labels.queue }} cannot be parked, and will hold it up. The error event says why.

      - alert: RiprapDependencyDown
        expr: min by (dependency) (riprap_dependency_up) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The queues that depend on {{ $labels.dependency }} are paused, because it is down.

      - alert: RiprapPoolExhausted
        expr: sum by (cluster, database, user) (rate(riprap_postgres_pool_timeouts_total[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Clients of {{ $labels.user }} on {{ $labels.database }} get errors because their pool is full.
            Run riprap clients to see who holds it, before you enlarge it.

      - alert: RiprapPoolQueueing
        expr: max by (cluster, database, user) (riprap_postgres_pool_longest_wait_seconds) > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Clients of {{ $labels.user }} on {{ $labels.database }} wait for over a second for a connection.
            Run riprap clients to see who holds their pool.

      - alert: RiprapQueueFailing
        expr: |
          sum by (vhost, queue) (rate(riprap_amqp_queue_retries_total[5m]))
          > sum by (vhost, queue) (rate(riprap_amqp_queue_deliveries_total[5m])) / 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Most deliveries from {{ $labels.queue }} are retries. Read its consumers' logs.

      # A new series starts at 1, and `increase` misses that first step.
      - alert: RiprapOutcomeUnknown
        expr: |
          count(
            increase(riprap_postgres_signals_total{reason="outcome_unknown"}[10m]) > 0
            or
            riprap_postgres_signals_total{reason="outcome_unknown"} > 0 unless riprap_postgres_signals_total offset 10m
          )
        labels:
          severity: warning
        annotations:
          summary: A write lost its answer. Unless its client retries under a unique key, check whether it committed.

      - alert: RiprapMessagesParked
        expr: sum by (reason) (increase(riprap_amqp_parked_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Messages were parked ({{ $labels.reason }}). Read them with riprap dlq, fix the cause and replay.

      # A depth dips while a command reads the queue, which must not restart the wait.
      - alert: RiprapDeadLettersWaiting
        expr: max by (vhost, queue) (max_over_time(riprap_amqp_dead_letter_messages[2m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value }} messages from {{ $labels.queue }} are parked. Start with riprap dlq summary {{ $labels.queue }},
            and follow docs/runbook.md.

      - alert: RiprapSweepFails
        expr: |
          sum by (sweep) (increase(riprap_recovery_sweeps_total{result="failed"}[15m])) > 0
          unless
          sum by (sweep) (increase(riprap_recovery_sweeps_total{result="ok"}[15m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The sweep {{ $labels.sweep }} keeps failing, so jobs stay stuck. riprap recover shows why.

      - alert: RiprapPaused
        expr: max(riprap_paused) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: riprap is paused and holds its clients. If the maintenance is over, run riprap resume.
