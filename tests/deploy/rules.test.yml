# promtool test rules tests/deploy/rules.test.yml. Each case has a twin that must stay quiet.
rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 1m

tests:
  - name: the last router goes; one detector of two goes
    interval: 1m
    input_series:
      - { series: 'flowsieve_service_info{service="router", instance="a"}', values: 1x9 stale }
      - { series: 'flowsieve_service_info{service="detector", instance="b"}', values: 1x9 stale }
      - { series: 'flowsieve_service_info{service="detector", instance="c"}', values: 1x20 }
    alert_rule_test:
      - { eval_time: 11m, alertname: FlowsieveDown }
      - eval_time: 13m
        alertname: FlowsieveDown
        exp_alerts:
          - exp_labels: { severity: critical, service: router }
            exp_annotations: { summary: No copy of router is running., runbook: "docs/monitoring.md#flowsievedown" }

  - name: one detector stalls; another is only slow to start
    interval: 1m
    input_series:
      - { series: 'flowsieve_service_info{service="detector", instance="a"}', values: 1x10 }
      - { series: 'flowsieve_service_info{service="detector", instance="b"}', values: 1x10 }
      - { series: 'flowsieve_healthy{instance="a"}', values: 1x3 0x6 }
      - { series: 'flowsieve_healthy{instance="b"}', values: 0 0 1x8 }
    alert_rule_test:
      - { eval_time: 2m, alertname: FlowsieveStalled }
      - eval_time: 7m
        alertname: FlowsieveStalled
        exp_alerts:
          - exp_labels: { severity: critical, service: detector, instance: a }
            exp_annotations: { summary: detector at a makes no progress., runbook: "docs/monitoring.md#flowsievestalled" }

  - name: a sensor stops and its detector later restarts; another sensor moves between detectors
    interval: 1m
    input_series:
      - { series: 'flowsieve_flows_total{sensor="dmz", instance="a"}', values: 0+60x10 600x19 stale }
      - { series: 'flowsieve_flows_total{sensor="office", instance="a"}', values: 0+60x10 600x19 stale }
      - { series: 'flowsieve_flows_total{sensor="office", instance="b"}', values: _x11 0+60x60 }
    alert_rule_test:
      - { eval_time: 20m, alertname: FlowsieveSilentSensor }
      - eval_time: 26m
        alertname: FlowsieveSilentSensor
        exp_alerts: &silent
          - exp_labels: { severity: warning, sensor: dmz }
            exp_annotations:
              summary: No flows from sensor dmz for 15 minutes.
              runbook: docs/monitoring.md#flowsievesilentsensor
      - { eval_time: 60m, alertname: FlowsieveSilentSensor, exp_alerts: *silent }

  - name: messages without flows from the start, until the sender is corrected
    interval: 1m
    input_series:
      - { series: flowsieve_last_flowless_batch_timestamp_seconds, values: 0+60x60 }
      - { series: flowsieve_last_flow_timestamp_seconds, values: 0x29 1800+60x30 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FlowsieveNoFlows
        exp_alerts: &no_flows
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: The detectors receive messages, and find no flow in them.
              runbook: docs/monitoring.md#flowsievenoflows
      - { eval_time: 31m, alertname: FlowsieveNoFlows }

  - name: one replica has only name records, and later the other's flows end
    interval: 1m
    input_series:
      - { series: 'flowsieve_last_flowless_batch_timestamp_seconds{instance="a"}', values: 0+60x80 }
      - { series: 'flowsieve_last_flow_timestamp_seconds{instance="a"}', values: 0x80 }
      - { series: 'flowsieve_last_flowless_batch_timestamp_seconds{instance="b"}', values: 0x80 }
      - { series: 'flowsieve_last_flow_timestamp_seconds{instance="b"}', values: 0+60x40 2400x39 }
    alert_rule_test:
      - { eval_time: 40m, alertname: FlowsieveNoFlows }
      - { eval_time: 54m, alertname: FlowsieveNoFlows }
      - { eval_time: 57m, alertname: FlowsieveNoFlows, exp_alerts: *no_flows }

  - name: a mixed topic goes silent a minute after its last flow
    interval: 1m
    input_series:
      - { series: flowsieve_last_flowless_batch_timestamp_seconds, values: 0+60x21 1260x39 }
      - { series: flowsieve_last_flow_timestamp_seconds, values: 0+60x20 1200x40 }
    alert_rule_test:
      - { eval_time: 35m, alertname: FlowsieveNoFlows }
      - { eval_time: 60m, alertname: FlowsieveNoFlows }

  - name: the same lag is minutes of work for one service and seconds for another
    interval: 1m
    input_series:
      - { series: 'flowsieve_service_info{service="incidents", instance="a"}', values: 1x10 }
      - { series: 'flowsieve_service_info{service="detector", instance="b"}', values: 1x10 }
      - { series: 'flowsieve_consumer_lag_messages{instance="a"}', values: 50000x10 }
      - { series: 'flowsieve_consumer_lag_messages{instance="b"}', values: 50000x10 }
      - { series: 'flowsieve_messages_in_total{instance="a"}', values: 0+6000x10 }
      - { series: 'flowsieve_messages_in_total{instance="b"}', values: 0+600000x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: FlowsieveLagging
        exp_alerts:
          - exp_labels: { severity: warning, service: incidents }
            exp_annotations:
              summary: incidents is 50k messages behind.
              runbook: docs/monitoring.md#flowsievelagging

  - name: a stream of dead letters; a single cut-off line
    interval: 1m
    input_series:
      - { series: 'flowsieve_dead_letters_total{cause="missing_field"}', values: 0+30x10 }
      - { series: 'flowsieve_dead_letters_total{cause="too_large"}', values: 0 1x9 }
    alert_rule_test:
      - eval_time: 5m
        alertname: FlowsieveDeadLetters
        exp_alerts:
          - exp_labels: { severity: warning, cause: missing_field }
            exp_annotations:
              summary: Records are being refused as missing_field.
              runbook: docs/monitoring.md#flowsievedeadletters

  - name: a short shift, then lasting drift, then no traffic
    interval: 1m
    input_series:
      - { series: flowsieve_score_drift, values: 0.9x19 0.02x110 }
      - { series: flowsieve_drifted_features, values: 0x39 4x90 }
      - { series: 'flowsieve_flows_total{sensor="dmz"}', values: 0+600x90 54000x40 }
    alert_rule_test:
      - { eval_time: 35m, alertname: FlowsieveDrift }
      - eval_time: 75m
        alertname: FlowsieveDrift
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Traffic has moved away from what the model was trained on.
              runbook: docs/monitoring.md#flowsievedrift
      - { eval_time: 120m, alertname: FlowsieveDrift }

  - name: alerts jump on one sensor and begin on another; a third is always noisy and a fourth is new
    interval: 1m
    input_series:
      - { series: 'flowsieve_flows_total{sensor="dmz"}', values: 0+60000x120 }
      - { series: 'flowsieve_attacks_total{sensor="dmz"}', values: 0+60x100 6600+600x20 }
      - { series: 'flowsieve_flows_total{sensor="lab"}', values: 0+60000x120 }
      - { series: 'flowsieve_attacks_total{sensor="lab"}', values: _x100 600+600x20 }
      - { series: 'flowsieve_flows_total{sensor="noisy"}', values: 0+60000x120 }
      - { series: 'flowsieve_attacks_total{sensor="noisy"}', values: 0+6000x120 }
      - { series: 'flowsieve_flows_total{sensor="new"}', values: _x75 0+60000x45 }
      - { series: 'flowsieve_attacks_total{sensor="new"}', values: _x75 0+6000x45 }
    alert_rule_test:
      - { eval_time: 99m, alertname: FlowsieveAlertStorm }
      - eval_time: 112m
        alertname: FlowsieveAlertStorm
        exp_alerts:
          - exp_labels: { severity: warning, sensor: dmz }
            exp_annotations:
              summary: Sensor dmz raises over five times its usual alerts.
              runbook: docs/monitoring.md#flowsievealertstorm
          - exp_labels: { severity: warning, sensor: lab }
            exp_annotations:
              summary: Sensor lab raises over five times its usual alerts.
              runbook: docs/monitoring.md#flowsievealertstorm

  - name: the LLM fails now and then, and then always
    interval: 1m
    input_series:
      - { series: 'flowsieve_judgments_total{outcome="answered"}', values: 0+60x15 900x15 }
      - { series: 'flowsieve_judgments_total{outcome="failed"}', values: 0+2x15 90+60x15 }
    alert_rule_test:
      - { eval_time: 15m, alertname: FlowsieveLlmDown }
      - eval_time: 26m
        alertname: FlowsieveLlmDown
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: Most calls to the LLM fail., runbook: "docs/monitoring.md#flowsievellmdown" }

  - name: an LLM outage fails no flow, and then the backlog expires
    interval: 1m
    input_series:
      - { series: flowsieve_llm_outage, values: 1x50 }
      - { series: flowsieve_router_queue_flows, values: 0x10 500x40 }
      - { series: 'flowsieve_judgments_total{outcome="waited_too_long"}', values: 0x20 0+60x30 }
    alert_rule_test:
      - { eval_time: 10m, alertname: FlowsieveLlmDown }
      - eval_time: 17m
        alertname: FlowsieveLlmDown
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: Most calls to the LLM fail., runbook: "docs/monitoring.md#flowsievellmdown" }
      - { eval_time: 30m, alertname: FlowsieveLlmOverloaded }
      - eval_time: 40m
        alertname: FlowsieveLlmOverloaded
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: The router sheds flows that the LLM has no time for.
              runbook: docs/monitoring.md#flowsievellmoverloaded

  - name: a bad bundle and a bad allow-list, each then replaced
    interval: 1m
    input_series:
      - { series: 'flowsieve_model_reload_failed{instance="a"}', values: 0 1x4 0x4 }
      - { series: 'flowsieve_allow_list_broken{instance="a"}', values: 0 1x4 0x4 }
    alert_rule_test:
      - eval_time: 4m
        alertname: FlowsieveReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: The detector at a refused the newest bundle, and keeps the old one.
              runbook: docs/monitoring.md#flowsievereloadfailed
      - eval_time: 4m
        alertname: FlowsieveAllowListBroken
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: a cannot read the allow-list, and keeps the last good one.
              runbook: docs/monitoring.md#flowsieveallowlistbroken
      - { eval_time: 8m, alertname: FlowsieveReloadFailed }
      - { eval_time: 8m, alertname: FlowsieveAllowListBroken }

  - name: one process loses input before its first scrape, one while it runs, and one loses none
    interval: 1m
    input_series:
      - { series: 'process_start_time_seconds{instance="a"}', values: 0x200 }
      - { series: 'process_start_time_seconds{instance="b"}', values: 0x200 }
      - { series: 'process_start_time_seconds{instance="c"}', values: 0x200 }
      - { series: 'flowsieve_lost_messages_total{instance="a", reason="expired"}', values: 900x200 }
      - { series: 'flowsieve_lost_messages_total{instance="b", reason="undecodable"}', values: 0x99 5x100 }
      - { series: 'flowsieve_lost_messages_total{instance="c", reason="expired"}', values: 0x200 }
      - { series: 'flowsieve_topic_resets_total{instance="a", reason="recreated"}', values: 1x200 }
      - { series: 'flowsieve_topic_resets_total{instance="c", reason="recreated"}', values: 0x200 }
    alert_rule_test:
      - eval_time: 2m
        alertname: FlowsieveInputLost
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, reason: expired }
            exp_annotations: { summary: a lost input messages (expired)., runbook: "docs/monitoring.md#flowsieveinputlost" }
      - eval_time: 102m
        alertname: FlowsieveInputLost
        exp_alerts:
          - exp_labels: { severity: critical, instance: b, reason: undecodable }
            exp_annotations: { summary: b lost input messages (undecodable)., runbook: "docs/monitoring.md#flowsieveinputlost" }
      - { eval_time: 190m, alertname: FlowsieveInputLost }
      - eval_time: 2m
        alertname: FlowsieveTopicReset
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, reason: recreated }
            exp_annotations: { summary: An input topic of a was recreated., runbook: "docs/monitoring.md#flowsievetopicreset" }
      - { eval_time: 70m, alertname: FlowsieveTopicReset }

  - name: one of two detectors finds that the model does not fit, until it is replaced
    interval: 1m
    input_series:
      - { series: 'flowsieve_model_misfit{instance="a"}', values: 0x4 1x9 0x9 }
      - { series: 'flowsieve_model_misfit{instance="b"}', values: 0x25 }
    alert_rule_test:
      - { eval_time: 4m, alertname: FlowsieveModelMisfit }
      - eval_time: 7m
        alertname: FlowsieveModelMisfit
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: The model does not fit the network, so its incidents are not serious and block nobody.
              runbook: "docs/monitoring.md#flowsievemodelmisfit"
      - { eval_time: 20m, alertname: FlowsieveModelMisfit }

  - name: the webhook fails for half an hour, then recovers and refuses one incident
    interval: 1m
    input_series:
      - { series: 'flowsieve_webhook_posts_total{outcome="retried"}', values: 0+1x30 30x30 }
      - { series: 'flowsieve_webhook_posts_total{outcome="refused"}', values: 0x39 1x20 }
      - { series: flowsieve_webhook_waiting, values: 3x30 0x30 }
    alert_rule_test:
      - { eval_time: 10m, alertname: FlowsieveWebhookFailing }
      - eval_time: 20m
        alertname: FlowsieveWebhookFailing
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: Posts to the webhook keep failing., runbook: "docs/monitoring.md#flowsievewebhookfailing" }
      - { eval_time: 30m, alertname: FlowsieveWebhookLosingIncidents }
      - eval_time: 42m
        alertname: FlowsieveWebhookLosingIncidents
        exp_alerts:
          - exp_labels: { severity: critical, outcome: refused }
            exp_annotations:
              summary: Posts to the webhook were refused.
              runbook: "docs/monitoring.md#flowsievewebhooklosingincidents"

  - name: denied summaries matter only once a router has an LLM, and only a router that answers nothing is stalled
    interval: 1m
    input_series:
      - { series: 'flowsieve_summaries_unavailable{instance="incidents"}', values: 1x40 }
      - { series: 'flowsieve_summarizer_waiting_incidents{instance="down"}', values: _x10 3x30 }
      - { series: 'flowsieve_summaries_total{instance="down", outcome="answered"}', values: _x10 0x30 }
      - { series: 'flowsieve_summarizer_waiting_incidents{instance="slow"}', values: _x10 3x30 }
      - { series: 'flowsieve_summaries_total{instance="slow", outcome="answered"}', values: _x10 0+1x30 }
    alert_rule_test:
      - { eval_time: 9m, alertname: FlowsieveSummariesUnavailable }
      - eval_time: 12m
        alertname: FlowsieveSummariesUnavailable
        exp_alerts:
          - exp_labels: { severity: warning, instance: incidents }
            exp_annotations:
              summary: incidents may not use the topics of incident summaries.
              runbook: "docs/monitoring.md#flowsievesummariesunavailable"
      - eval_time: 30m
        alertname: FlowsieveSummariesStalled
        exp_alerts:
          - exp_labels: { severity: warning, instance: down }
            exp_annotations:
              summary: Incidents wait at down, and its LLM writes no summaries.
              runbook: "docs/monitoring.md#flowsievesummariesstalled"

  - name: a bad indicator list, and a detector whose ACLs lack the behavior topics, each then repaired
    interval: 1m
    input_series:
      - { series: 'flowsieve_indicator_lists_broken{instance="a"}', values: 0 2x4 0x4 }
      - { series: 'flowsieve_behavior_unavailable{instance="a"}', values: 1x5 0x4 }
    alert_rule_test:
      - eval_time: 4m
        alertname: FlowsieveIndicatorListBroken
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: a cannot read an indicator list, and keeps the last good one.
              runbook: docs/monitoring.md#flowsieveindicatorlistbroken
      - eval_time: 4m
        alertname: FlowsieveBehaviorUnavailable
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: a may not use the topics of behavior detection.
              runbook: docs/monitoring.md#flowsievebehaviorunavailable
      - { eval_time: 8m, alertname: FlowsieveIndicatorListBroken }
      - { eval_time: 8m, alertname: FlowsieveBehaviorUnavailable }

  - name: the detector has been down since before any lookback; no router was ever deployed
    interval: 1m
    input_series:
      - { series: 'flowsieve_service_info{service="incidents", instance="a"}', values: 1x5 }
    alert_rule_test:
      - { eval_time: 1m, alertname: FlowsieveDown }
      - eval_time: 3m
        alertname: FlowsieveDown
        exp_alerts:
          - exp_labels: { severity: critical, service: detector }
            exp_annotations:
              summary: No copy of detector is running.
              runbook: docs/monitoring.md#flowsievedown

  - name: only Kafka knows of a router, whose lag grows; the incident service has merely not committed
    interval: 1m
    input_series:
      - { series: 'flowsieve_service_info{service="detector", instance="a"}', values: 1x20 }
      - { series: 'flowsieve_service_info{service="incidents", instance="b"}', values: 1x20 }
      - { series: 'flowsieve_consumer_lag_messages{instance="b"}', values: 0x20 }
      - { series: 'flowsieve_group_lag_messages{service="incidents", instance="a"}', values: 9000x20 }
      - { series: 'flowsieve_group_lag_messages{service="router", instance="a"}', values: 0+500x20 }
      - { series: 'flowsieve_group_lag_messages{service="router", instance="b"}', values: 0+500x20 }
    alert_rule_test:
      - eval_time: 3m
        alertname: FlowsieveDown
        exp_alerts:
          - exp_labels: { severity: critical, service: router }
            exp_annotations:
              summary: No copy of router is running.
              runbook: docs/monitoring.md#flowsievedown
      - { eval_time: 7m, alertname: FlowsieveLagging }
      - eval_time: 10m
        alertname: FlowsieveLagging
        exp_alerts:
          - exp_labels: { severity: warning, service: router }
            exp_annotations:
              summary: router is 5k messages behind.
              runbook: docs/monitoring.md#flowsievelagging

  - name: a frozen detector still reports its last lag
    interval: 1m
    input_series:
      - { series: 'flowsieve_service_info{service="detector", instance="a"}', values: 1x10 }
      - { series: 'flowsieve_healthy{instance="a"}', values: 0x10 }
      - { series: 'flowsieve_consumer_lag_messages{instance="a"}', values: 3x10 }
      - { series: 'flowsieve_group_lag_messages{service="detector", instance="b"}', values: 50000x10 }
    alert_rule_test:
      - eval_time: 6m
        alertname: FlowsieveLagging
        exp_alerts:
          - exp_labels: { severity: warning, service: detector }
            exp_annotations:
              summary: detector is 50k messages behind.
              runbook: docs/monitoring.md#flowsievelagging

  - name: one of two replicas fails its scrapes; so does another program
    interval: 1m
    input_series:
      - { series: 'flowsieve_service_info{service="detector", instance="a"}', values: 1x10 }
      - { series: 'flowsieve_service_info{service="detector", instance="b"}', values: 1 1 stale }
      - { series: 'up{instance="a"}', values: 1x10 }
      - { series: 'up{instance="b"}', values: 1 1 0x8 }
      - { series: 'up{instance="other"}', values: 0x10 }
    alert_rule_test:
      - { eval_time: 3m, alertname: FlowsieveUnreachable }
      - eval_time: 5m
        alertname: FlowsieveUnreachable
        exp_alerts:
          - exp_labels: { severity: warning, service: detector, instance: b }
            exp_annotations:
              summary: The replica of detector at b cannot be scraped.
              runbook: docs/monitoring.md#flowsieveunreachable

  - name: a new sensor sends one burst, and is silent only 15 minutes later
    interval: 1m
    input_series:
      - { series: 'flowsieve_flows_total{sensor="new"}', values: _x19 273x30 }
    alert_rule_test:
      - { eval_time: 33m, alertname: FlowsieveSilentSensor }
      - eval_time: 36m
        alertname: FlowsieveSilentSensor
        exp_alerts:
          - exp_labels: { severity: warning, sensor: new }
            exp_annotations:
              summary: No flows from sensor new for 15 minutes.
              runbook: docs/monitoring.md#flowsievesilentsensor

  - name: counters start non-zero, and again at the same value after a restart
    interval: 1m
    input_series:
      - { series: 'process_start_time_seconds', values: 0x89 5400x30 }
      - { series: 'flowsieve_dead_letters_total{cause="not_json"}', values: 300x120 }
      - { series: 'flowsieve_webhook_posts_total{outcome="dropped"}', values: 1x120 }
      - { series: 'flowsieve_webhook_posts_total{outcome="delivered"}', values: 7x120 }
      - { series: 'flowsieve_lost_messages_total{reason="expired"}', values: 0x120 }
    alert_rule_test:
      - eval_time: 3m
        alertname: FlowsieveDeadLetters
        exp_alerts:
          - exp_labels: { severity: warning, cause: not_json }
            exp_annotations:
              summary: Records are being refused as not_json.
              runbook: docs/monitoring.md#flowsievedeadletters
      - eval_time: 3m
        alertname: FlowsieveWebhookLosingIncidents
        exp_alerts:
          - exp_labels: { severity: critical, outcome: dropped }
            exp_annotations:
              summary: Posts to the webhook were dropped.
              runbook: docs/monitoring.md#flowsievewebhooklosingincidents
      - eval_time: 93m
        alertname: FlowsieveDeadLetters
        exp_alerts:
          - exp_labels: { severity: warning, cause: not_json }
            exp_annotations:
              summary: Records are being refused as not_json.
              runbook: docs/monitoring.md#flowsievedeadletters
      - eval_time: 93m
        alertname: FlowsieveWebhookLosingIncidents
        exp_alerts:
          - exp_labels: { severity: critical, outcome: dropped }
            exp_annotations:
              summary: Posts to the webhook were dropped.
              runbook: docs/monitoring.md#flowsievewebhooklosingincidents
      - { eval_time: 80m, alertname: FlowsieveDeadLetters }
      - { eval_time: 80m, alertname: FlowsieveWebhookLosingIncidents }
      - { eval_time: 93m, alertname: FlowsieveInputLost }

  - name: the store fails until the input is paused, then recovers and rejects a record
    interval: 1m
    input_series:
      - { series: 'flowsieve_store_up{instance="a"}', values: 1 0x9 1x30 }
      - { series: 'flowsieve_store_backpressure{instance="a"}', values: 0x5 1x4 0x30 }
      - { series: 'flowsieve_store_records_total{outcome="written"}', values: 5+5x40 }
      - { series: 'flowsieve_store_records_total{outcome="rejected"}', values: 0x11 1x28 }
    alert_rule_test:
      - eval_time: 4m
        alertname: FlowsieveStoreDown
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: a cannot write to the store, and queues its records.
              runbook: docs/monitoring.md#flowsievestoredown
      - { eval_time: 4m, alertname: FlowsieveStoreBackpressure }
      - eval_time: 8m
        alertname: FlowsieveStoreBackpressure
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: a has paused its input until the store accepts writes.
              runbook: docs/monitoring.md#flowsievestorebackpressure
      - { eval_time: 8m, alertname: FlowsieveStoreRejectingRecords }
      - eval_time: 13m
        alertname: FlowsieveStoreRejectingRecords
        exp_alerts:
          - exp_labels: { severity: warning, outcome: rejected }
            exp_annotations:
              summary: The store rejected records.
              runbook: docs/monitoring.md#flowsievestorerejectingrecords
      - { eval_time: 13m, alertname: FlowsieveStoreDown }

  - name: one destination fails and drops incidents; another fails briefly and reaches some recipients
    interval: 1m
    input_series:
      - { series: 'flowsieve_notification_failing{destination="1-slack"}', values: 1x30 }
      - { series: 'flowsieve_notification_failing{destination="2-mailto"}', values: 1 1 0x28 }
      - { series: 'flowsieve_notification_incidents_total{destination="1-slack", outcome="dropped"}', values: 4x30 }
      - { series: 'flowsieve_notification_incidents_total{destination="2-mailto", outcome="single"}', values: 4x30 }
      - { series: 'flowsieve_notification_messages_total{destination="2-mailto", outcome="partial"}', values: 0 0 1x28 }
    alert_rule_test:
      - eval_time: 6m
        alertname: FlowsieveNotificationsFailing
        exp_alerts:
          - exp_labels: { severity: critical, destination: 1-slack }
            exp_annotations:
              summary: Notifications to 1-slack keep failing.
              runbook: docs/monitoring.md#flowsievenotificationsfailing
      - eval_time: 6m
        alertname: FlowsieveNotificationsDropped
        exp_alerts:
          - exp_labels: { severity: critical, destination: 1-slack, outcome: dropped }
            exp_annotations:
              summary: Incidents were dropped from the queue of 1-slack.
              runbook: docs/monitoring.md#flowsievenotificationsdropped
      - eval_time: 6m
        alertname: FlowsieveNotificationsPartial
        exp_alerts:
          - exp_labels: { severity: warning, destination: 2-mailto, outcome: partial }
            exp_annotations:
              summary: A notification reached only some recipients of 2-mailto.
              runbook: docs/monitoring.md#flowsievenotificationspartial
      - { eval_time: 25m, alertname: FlowsieveNotificationsDropped }
      - { eval_time: 25m, alertname: FlowsieveNotificationsPartial }
