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
      - series: riprap_amqp_queue_parking_failures_total{vhost="/", queue="orders"}
        values: 0x9 1+1x20
      - series: riprap_dependency_up{dependency="billing"}
        values: 1 1 0 0 1x5 0x20
      - series: riprap_postgres_pool_timeouts_total{cluster="db:5432", database="shop", user="web"}
        values: 0 1x8 2+1x20
      - series: riprap_postgres_pool_timeouts_total{cluster="db:5432", database="shop", user="jobs"}
        values: 3x30
      - series: riprap_postgres_pool_longest_wait_seconds{cluster="db:5432", database="shop", user="web"}
        values: 0 4 4 0x6 2x20
      - series: riprap_postgres_pool_longest_wait_seconds{cluster="db:5432", database="shop", user="jobs"}
        values: 0.2x30
      - series: riprap_amqp_queue_deliveries_total{vhost="/", queue="orders"}
        values: 0+100x30
      - series: riprap_amqp_queue_retries_total{vhost="/", queue="orders", tier="quick"}
        values: 0x9 80+80x20
      - series: riprap_amqp_queue_deliveries_total{vhost="/", queue="mail"}
        values: 0+100x30
      - series: riprap_amqp_queue_retries_total{vhost="/", queue="mail", tier="quick"}
        values: 0+10x30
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
          - labels: '{alertname="RiprapParkingFails", vhost="/", queue="orders"}'
            value: 1
          - labels: '{alertname="RiprapDependencyDown", dependency="billing"}'
            value: 1
          - labels: '{alertname="RiprapPoolExhausted", cluster="db:5432", database="shop", user="web"}'
            value: 1
          - labels: '{alertname="RiprapPoolQueueing", cluster="db:5432", database="shop", user="web"}'
            value: 1
          - labels: '{alertname="RiprapQueueFailing", vhost="/", queue="orders"}'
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
