# Each alert has a runbook entry under its name in docs/monitoring.md. Tests: tests/deploy/rules.test.yml.
#
# increase() misses a series' first sample, which holds a first event, or all that a process counted before its first
# scrape. So where a single burst must fire a rule, a counter's increase is the first of these that applies:
#   increase(x[W]) > x                                           most of the increase preceded a reset
#   last_over_time(x[W]) unless last_over_time(x[1h] offset W)   the series is new
#   x and ... time() - process_start_time_seconds < W            the process is new, although the series may not be
#   increase(x[W])
groups:
  - name: flowsieve
    rules:
      - alert: FlowsieveDown
        # Not `up == 0`: service discovery drops a stopped container, so no target is left to be down.
        # A detector is required. Another service is expected if it ran recently or Kafka has offsets of its group,
        # and the line with ALERTS keeps expecting an incident service however long it stays down.
        expr: |
          absent(flowsieve_service_info{service="detector"})
          or group by (service) (
            max_over_time(flowsieve_service_info[1d])
            or flowsieve_group_lag_messages
            or last_over_time(ALERTS{alertname="FlowsieveDown", alertstate="firing", service="incidents"}[1d])
          ) unless on (service) flowsieve_service_info
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No copy of {{ $labels.service }} is running.
          runbook: docs/monitoring.md#flowsievedown

      - alert: FlowsieveUnreachable
        # FlowsieveDown covers a service without any replica.
        expr: |
          max_over_time(flowsieve_service_info[1d]) and on (job, instance) up == 0
          and on (service) flowsieve_service_info
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The replica of {{ $labels.service }} at {{ $labels.instance }} cannot be scraped."
          runbook: docs/monitoring.md#flowsieveunreachable

      - alert: FlowsieveStalled
        expr: flowsieve_healthy * on (job, instance) group_left (service) flowsieve_service_info == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} at {{ $labels.instance }} makes no progress."
          runbook: docs/monitoring.md#flowsievestalled

      - alert: FlowsieveInputLost
        expr: |
          sum by (instance, reason) (
            increase(flowsieve_lost_messages_total[1h]) > flowsieve_lost_messages_total
            or last_over_time(flowsieve_lost_messages_total[1h])
              unless last_over_time(flowsieve_lost_messages_total[1h] offset 1h)
            or flowsieve_lost_messages_total and on (job, instance) time() - process_start_time_seconds < 3600
            or increase(flowsieve_lost_messages_total[1h])
          ) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} lost input messages ({{ $labels.reason }})."
          runbook: docs/monitoring.md#flowsieveinputlost

      - alert: FlowsieveTopicReset
        expr: |
          sum by (instance, reason) (
            increase(flowsieve_topic_resets_total[1h]) > flowsieve_topic_resets_total
            or last_over_time(flowsieve_topic_resets_total[1h])
              unless last_over_time(flowsieve_topic_resets_total[1h] offset 1h)
            or flowsieve_topic_resets_total and on (job, instance) time() - process_start_time_seconds < 3600
            or increase(flowsieve_topic_resets_total[1h])
          ) > 0
        labels: { severity: warning }
        annotations:
          summary: An input topic of {{ $labels.instance }} was {{ $labels.reason }}.
          runbook: docs/monitoring.md#flowsievetopicreset

      - alert: FlowsieveSilentSensor
        # The look back keeps this firing after a detector restarts, and so forgets the sensor.
        expr: |
          sum by (sensor) (max_over_time(flowsieve_flows_total[1d])) > 0
          unless sum by (sensor) (
            increase(flowsieve_flows_total[10m]) > flowsieve_flows_total
            or last_over_time(flowsieve_flows_total[10m])
              unless last_over_time(flowsieve_flows_total[1h] offset 10m)
            or flowsieve_flows_total and on (job, instance) time() - process_start_time_seconds < 600
            or increase(flowsieve_flows_total[10m])
          ) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: No flows from sensor {{ $labels.sensor }} for 15 minutes.
          runbook: docs/monitoring.md#flowsievesilentsensor

      - alert: FlowsieveNoFlows
        # Over all replicas, since one may hold only a partition of other events. The look back survives a restart.
        expr: |
          max(flowsieve_last_flowless_batch_timestamp_seconds)
            - max(max_over_time(flowsieve_last_flow_timestamp_seconds[15m])) > 600
          and time() - max(flowsieve_last_flowless_batch_timestamp_seconds) < 900
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The detectors receive messages, and find no flow in them.
          runbook: docs/monitoring.md#flowsievenoflows

      - alert: FlowsieveLagging
        # Over a minute's work is waiting. For a service that is down or unhealthy, Kafka's offsets give the lag.
        expr: |
          (
            sum by (service) (
              flowsieve_consumer_lag_messages * on (job, instance) group_left (service) flowsieve_service_info
            ) unless on (service) (
              flowsieve_group_lag_messages
              and on (service) (flowsieve_service_info and on (job, instance) flowsieve_healthy == 0)
            )
            or max by (service) (flowsieve_group_lag_messages)
          ) > 1000 + 60 * (
            sum by (service) (
              rate(flowsieve_messages_in_total[5m]) * on (job, instance) group_left (service) flowsieve_service_info
            )
            or 0 * group by (service) (flowsieve_service_info or flowsieve_group_lag_messages)
          )
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} is {{ $value | humanize }} messages behind."
          runbook: docs/monitoring.md#flowsievelagging

      - alert: FlowsieveDeadLetters
        expr: |
          sum by (cause) (
            increase(flowsieve_dead_letters_total[10m]) > flowsieve_dead_letters_total
            or last_over_time(flowsieve_dead_letters_total[10m])
              unless last_over_time(flowsieve_dead_letters_total[1h] offset 10m)
            or flowsieve_dead_letters_total and on (job, instance) time() - process_start_time_seconds < 600
            or increase(flowsieve_dead_letters_total[10m])
          ) > 10
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: Records are being refused as {{ $labels.cause }}.
          runbook: docs/monitoring.md#flowsievedeadletters

      - alert: FlowsieveDrift
        # The gauges keep their last value when traffic stops.
        expr: |
          (max(flowsieve_score_drift) > 0.25 or max(flowsieve_drifted_features) >= 3)
          and sum(rate(flowsieve_flows_total[10m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Traffic has moved away from what the model was trained on.
          runbook: docs/monitoring.md#flowsievedrift

      - alert: FlowsieveModelMisfit
        expr: max(flowsieve_model_misfit) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The model does not fit the network, so its incidents are not serious and block nobody.
          runbook: docs/monitoring.md#flowsievemodelmisfit

      - alert: FlowsieveAlertStorm
        # Over one alert a second, and five times an earlier hour, once the sensor has been seen for that long.
        # A sensor that never alerted has no attack series.
        expr: |
          sum by (sensor) (
            increase(flowsieve_attacks_total[5m]) > flowsieve_attacks_total
            or last_over_time(flowsieve_attacks_total[5m])
              unless last_over_time(flowsieve_attacks_total[1h] offset 5m)
            or flowsieve_attacks_total and on (job, instance) time() - process_start_time_seconds < 300
            or increase(flowsieve_attacks_total[5m])
          ) / 300 > 1 > 5 * (
            sum by (sensor) (rate(flowsieve_attacks_total[1h] offset 30m))
            or 0 * sum by (sensor) (flowsieve_flows_total offset 30m)
          )
          and sum by (sensor) (flowsieve_flows_total offset 90m)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Sensor {{ $labels.sensor }} raises over five times its usual alerts.
          runbook: docs/monitoring.md#flowsievealertstorm

      - alert: FlowsieveLlmDown
        expr: |
          sum(rate(flowsieve_judgments_total{outcome="failed"}[5m]))
          > sum(rate(flowsieve_judgments_total{outcome="answered"}[5m]))
          or max(flowsieve_llm_outage) > 0 and sum(flowsieve_router_queue_flows) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Most calls to the LLM fail.
          runbook: docs/monitoring.md#flowsievellmdown

      - alert: FlowsieveLlmOverloaded
        expr: sum(rate(flowsieve_judgments_total{outcome=~"queue_full|waited_too_long"}[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The router sheds flows that the LLM has no time for.
          runbook: docs/monitoring.md#flowsievellmoverloaded

      - alert: FlowsieveWebhookFailing
        expr: sum(rate(flowsieve_webhook_posts_total{outcome="retried"}[5m])) > 0 and sum(flowsieve_webhook_waiting) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Posts to the webhook keep failing.
          runbook: docs/monitoring.md#flowsievewebhookfailing

      - alert: FlowsieveWebhookLosingIncidents
        expr: |
          sum by (outcome) (
            increase(flowsieve_webhook_posts_total[15m]) > flowsieve_webhook_posts_total
            or last_over_time(flowsieve_webhook_posts_total[15m])
              unless last_over_time(flowsieve_webhook_posts_total[1h] offset 15m)
            or flowsieve_webhook_posts_total and on (job, instance) time() - process_start_time_seconds < 900
            or increase(flowsieve_webhook_posts_total[15m])
          ) > 0
          and on (outcome) last_over_time(flowsieve_webhook_posts_total{outcome=~"refused|dropped"}[15m])
        labels: { severity: critical }
        annotations:
          summary: Posts to the webhook were {{ $labels.outcome }}.
          runbook: docs/monitoring.md#flowsievewebhooklosingincidents

      - alert: FlowsieveReloadFailed
        expr: flowsieve_model_reload_failed == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: The detector at {{ $labels.instance }} refused the newest bundle, and keeps the old one.
          runbook: docs/monitoring.md#flowsievereloadfailed

      - alert: FlowsieveAllowListBroken
        expr: flowsieve_allow_list_broken == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read the allow-list, and keeps the last good one."
          runbook: docs/monitoring.md#flowsieveallowlistbroken

      - alert: FlowsieveIndicatorListBroken
        expr: flowsieve_indicator_lists_broken > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read an indicator list, and keeps the last good one."
          runbook: docs/monitoring.md#flowsieveindicatorlistbroken

      - alert: FlowsieveBehaviorUnavailable
        expr: flowsieve_behavior_unavailable == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} may not use the topics of behavior detection."
          runbook: docs/monitoring.md#flowsievebehaviorunavailable

      - alert: FlowsieveSummariesUnavailable
        expr: flowsieve_summaries_unavailable == 1 and on () count(flowsieve_summarizer_waiting_incidents)
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} may not use the topics of incident summaries."
          runbook: docs/monitoring.md#flowsievesummariesunavailable

      - alert: FlowsieveSummariesStalled
        expr: |
          min_over_time(flowsieve_summarizer_waiting_incidents[15m]) > 0
          unless on (job, instance) increase(flowsieve_summaries_total{outcome="answered"}[15m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Incidents wait at {{ $labels.instance }}, and its LLM writes no summaries."
          runbook: docs/monitoring.md#flowsievesummariesstalled

      - alert: FlowsieveStoreDown
        expr: flowsieve_store_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot write to the store, and queues its records."
          runbook: docs/monitoring.md#flowsievestoredown

      - alert: FlowsieveStoreBackpressure
        expr: flowsieve_store_backpressure == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has paused its input until the store accepts writes."
          runbook: docs/monitoring.md#flowsievestorebackpressure

      - alert: FlowsieveStoreRejectingRecords
        expr: |
          sum by (outcome) (
            increase(flowsieve_store_records_total[15m]) > flowsieve_store_records_total
            or last_over_time(flowsieve_store_records_total[15m])
              unless last_over_time(flowsieve_store_records_total[1h] offset 15m)
            or flowsieve_store_records_total and on (job, instance) time() - process_start_time_seconds < 900
            or increase(flowsieve_store_records_total[15m])
          ) > 0
          and on (outcome) last_over_time(flowsieve_store_records_total{outcome=~"rejected"}[15m])
        labels: { severity: warning }
        annotations:
          summary: The store rejected records.
          runbook: docs/monitoring.md#flowsievestorerejectingrecords

      - alert: FlowsieveNotificationsFailing
        expr: max by (destination) (flowsieve_notification_failing) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Notifications to {{ $labels.destination }} keep failing.
          runbook: docs/monitoring.md#flowsievenotificationsfailing

      - alert: FlowsieveNotificationsDropped
        expr: |
          sum by (destination, outcome) (
            increase(flowsieve_notification_incidents_total[15m]) > flowsieve_notification_incidents_total
            or last_over_time(flowsieve_notification_incidents_total[15m])
              unless last_over_time(flowsieve_notification_incidents_total[1h] offset 15m)
            or flowsieve_notification_incidents_total and on (job, instance) time() - process_start_time_seconds < 900
            or increase(flowsieve_notification_incidents_total[15m])
          ) > 0
          and on (outcome) last_over_time(flowsieve_notification_incidents_total{outcome=~"dropped"}[15m])
        labels: { severity: critical }
        annotations:
          summary: Incidents were dropped from the queue of {{ $labels.destination }}.
          runbook: docs/monitoring.md#flowsievenotificationsdropped

      - alert: FlowsieveNotificationsPartial
        expr: |
          sum by (destination, outcome) (
            increase(flowsieve_notification_messages_total[15m]) > flowsieve_notification_messages_total
            or last_over_time(flowsieve_notification_messages_total[15m])
              unless last_over_time(flowsieve_notification_messages_total[1h] offset 15m)
            or flowsieve_notification_messages_total and on (job, instance) time() - process_start_time_seconds < 900
            or increase(flowsieve_notification_messages_total[15m])
          ) > 0
          and on (outcome) last_over_time(flowsieve_notification_messages_total{outcome=~"partial"}[15m])
        labels: { severity: warning }
        annotations:
          summary: A notification reached only some recipients of {{ $labels.destination }}.
          runbook: docs/monitoring.md#flowsievenotificationspartial
