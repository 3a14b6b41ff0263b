# For `promtool test rules`. Each alert fires for its failure, and stays silent for failures that riprap hides.
rule_files:
  - alerts.yml
tests:
  - interval: 1m
    input_series:
      - series: up{job="riprap", instance="a"}
        values: 1x9 0x20
      - series: riprap_postgres_up{cluster="db:5432", instance="a"}
        values: 1x9 0x20
      - series: riprap_postgres_up{cluster="db:5432", instance="b"}
        values: 1x30
      - series: riprap_amqp_up
        values: 1x9 0x20
      - series: riprap_amqp_parking_failures_total
        values: 0x9 1+1x20
      - series: riprap_dependency_up{dependency="billing"}
        values: 1 1 0 0 1x5 0x20
      - series: riprap_postgres_signals_total{reason="pool_timeout"}
        values: 0 1x8 2+1x20
      - series: riprap_postgres_signals_total{reason="outcome_unknown"}
        values: _x15 1x15
      - series: riprap_amqp_parked_total{reason="quick"}
        values: 0x14 1x15
      - series: riprap_recovery_sweeps_total{sweep="broken", result="failed"}
        values: 0x9 1+1x20
      - series: riprap_recovery_sweeps_total{sweep="broken", result="ok"}
        values: 0x30
      - series: riprap_recovery_sweeps_total{sweep="flaky", result="failed"}
        values: 0+1x30
      - series: riprap_recovery_sweeps_total{sweep="flaky", result="ok"}
        values: 0+1x30
      - series: riprap_amqp_dead_letter_messages{vhost="/", queue="orders", instance="a"}
        values: 0 3x8 0 3x13 0x6
      - series: riprap_amqp_dead_letter_messages{vhost="/", queue="orders", instance="b"}
        values: 0x30
      - series: riprap_amqp_dead_letter_messages{vhost="/", queue="replayed", instance="a"}
        values: 0 40x9 0x20
      - series: riprap_paused
        values: 0 1 1 0x6 1x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: count without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - labels: '{alertname="RiprapDown", instance="a"}'
            value: 1
          - labels: '{alertname="RiprapPostgresUnreachable", cluster="db:5432"}'
            value: 1
          - labels: '{alertname="RiprapBrokerUnreachable"}'
            value: 1
          - labels: '{alertname="RiprapParkingFails"}'
            value: 1
          - labels: '{alertname="RiprapDependencyDown", dependency="billing"}'
            value: 1
          - labels: '{alertname="RiprapPoolExhausted", reason="pool_timeout"}'
            value: 1
          - labels: '{alertname="RiprapOutcomeUnknown"}'
            value: 1
          - labels: '{alertname="RiprapMessagesParked", reason="quick"}'
            value: 1
          - labels: '{alertname="RiprapDeadLettersWaiting", vhost="/", queue="orders"}'
            value: 1
          - labels: '{alertname="RiprapSweepFails", sweep="broken"}'
            value: 1
          - labels: '{alertname="RiprapPaused"}'
            value: 1
      - expr: ALERTS{alertname=~"RiprapOutcomeUnknown|RiprapMessagesParked|RiprapDeadLettersWaiting"}
        eval_time: 29m
        exp_samples: []
