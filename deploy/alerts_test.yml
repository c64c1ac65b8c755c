# Run `promtool test rules deploy/alerts_test.yml`. Each case lists all the alerts that fire at its time.
rule_files: [alerts.yml]
evaluation_interval: 5m
tests:
  - name: a healthy site
    interval: 5m
    input_series:
      - {series: 'up{job="brainsieve"}', values: 1x30}
      - {series: brainsieve_broker_up, values: 1x30}
      - {series: 'brainsieve_worker_processes{stage="segment"}', values: 2x30}
      - {series: 'brainsieve_studies{status="queued"}', values: 50x30}
      - {series: 'brainsieve_studies{status="done"}', values: 0+9x30}
      - {series: 'brainsieve_studies{status="failed"}', values: 0+1x30}
      - {series: 'brainsieve_disk_free_bytes{of="database"}', values: 9000000000x30}
      - {series: brainsieve_webhook_backlog, values: 1x9 0 1x9 0 1x9}
      - {series: brainsieve_watch_age_seconds, values: 600x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 150m, exp_samples: []}
  - name: studies arrive, but no worker runs and no source is reached
    interval: 5m
    input_series:
      - {series: brainsieve_broker_up, values: 1x30}
      - {series: 'brainsieve_worker_processes{stage="segment"}', values: 0x30}
      - {series: 'brainsieve_studies{status="queued"}', values: 1+5x30}
      - {series: 'brainsieve_studies{status="done"}', values: 7x30}
      - {series: brainsieve_watch_age_seconds, values: 18000+300x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 150m
        exp_samples:
          - {labels: '{alertname="BrainsieveNoWorker"}', value: 1}
          - {labels: '{alertname="BrainsieveStalled"}', value: 1}
          - {labels: '{alertname="BrainsieveWatchLate"}', value: 1}
  - name: the other faults
    interval: 5m
    input_series:
      - {series: 'up{job="brainsieve"}', values: 0x30}
      - {series: brainsieve_broker_up, values: 0x30}
      - {series: 'brainsieve_worker_processes{stage="segment"}', values: 0x30}
      - {series: 'brainsieve_studies{status="failed"}', values: 0+5x30}
      - {series: 'brainsieve_disk_free_bytes{of="database"}', values: 1000000x30}
      - {series: brainsieve_webhook_backlog, values: 3x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 150m
        exp_samples:
          - {labels: '{alertname="BrainsieveBrokerDown"}', value: 1}
          - {labels: '{alertname="BrainsieveDiskLow"}', value: 1}
          - {labels: '{alertname="BrainsieveDown"}', value: 1}
          - {labels: '{alertname="BrainsieveFailures"}', value: 1}
          - {labels: '{alertname="BrainsieveUndelivered"}', value: 1}
