# Cases that span days, which would be slow at the evaluation interval of rules.test.yml.
rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 1h

tests:
  - name: the incident service stays down for three days; so does a router that was retired
    interval: 1h
    input_series:
      - { series: 'flowsieve_service_info{service="detector", instance="a"}', values: 1x80 }
      - { series: 'flowsieve_service_info{service="incidents", instance="b"}', values: 1 stale }
      - { series: 'flowsieve_service_info{service="router", instance="c"}', values: 1 stale }
    alert_rule_test:
      - eval_time: 72h
        alertname: FlowsieveDown
        exp_alerts:
          - exp_labels: { severity: critical, service: incidents }
            exp_annotations:
              summary: No copy of incidents is running.
              runbook: docs/monitoring.md#flowsievedown
