# promtool test rules deploy/prometheus/alerts_test.yaml
# Each alert is silent at the first time, and fires at the second. Values are a minute apart.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="disagg", instance="a"}'
        values: 1x9 0x20
      - series: 'up{job="disagg", instance="b"}'
        values: 1x30
    alert_rule_test:
      - {alertname: DisaggGatewayDown, eval_time: 11m}
      - alertname: DisaggGatewayDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: disagg, severity: warning, instance: a}
            exp_annotations:
              summary: "a does not answer scrapes."
  - interval: 1m
    input_series:
      - series: 'disagg_workers_wanted{job="disagg", role="decode"}'
        values: 1x9 stale
    alert_rule_test:
      - {alertname: DisaggFleetUnseen, eval_time: 14m}
      - alertname: DisaggFleetUnseen
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: disagg, severity: critical}
            exp_annotations:
              summary: "No fleet reports: disagg serve is down, is not scraped, or has no nodes."
  - interval: 1m
    input_series:
      - series: 'disagg_gateway_ready{job="disagg", instance="a"}'
        values: 0x30
      - series: 'disagg_gateway_ready{job="disagg", instance="b"}'
        values: 1x9 0x20
    alert_rule_test:
      - {alertname: DisaggNotServing, eval_time: 14m}
      - alertname: DisaggNotServing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: disagg, severity: critical}
            exp_annotations:
              summary: "No gateway has a decode worker to send requests to."
  - interval: 1m
    input_series:
      - series: 'disagg_workers{job="disagg", role="decode", state="ready"}'
        values: 2x9 1x20
      - series: 'disagg_workers{job="disagg", role="decode", state="failed"}'
        values: 0x9 1x20
      - series: 'disagg_workers_wanted{job="disagg", role="decode"}'
        values: 2x30
    alert_rule_test:
      - {alertname: DisaggWorkersMissing, eval_time: 24m}
      - alertname: DisaggWorkersMissing
        eval_time: 26m
        exp_alerts:
          - exp_labels: {job: disagg, severity: warning, role: decode}
            exp_annotations:
              summary: "Fewer decode workers are ready than were asked for."
  - interval: 1m
    input_series:
      - series: 'disagg_worker_restarts_total{job="disagg"}'
        values: 0x15 2x4 3x5
    alert_rule_test:
      - {alertname: DisaggWorkersRestarting, eval_time: 20m}
      - alertname: DisaggWorkersRestarting
        eval_time: 22m
        exp_alerts:
          - exp_labels: {job: disagg, severity: warning}
            exp_annotations:
              summary: "Workers have restarted three times or more in 15 minutes."
  - interval: 1m
    input_series:
      - series: 'disagg_controller_connected{job="disagg", instance="a"}'
        values: 1 0 0 1x6 0x20
    alert_rule_test:
      - {alertname: DisaggControllerLost, eval_time: 14m}
      - alertname: DisaggControllerLost
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: disagg, severity: warning, instance: a}
            exp_annotations:
              summary: "a does not hear the controller, so it learns of no new worker."
  - interval: 1m
    input_series:
      - series: 'disagg_requests_total{job="disagg", outcome="stop"}'
        values: 0+1000x30
      - series: 'disagg_requests_total{job="disagg", outcome="error"}'
        values: 0+5x15 125+50x14
    alert_rule_test:
      - {alertname: DisaggRequestsFailing, eval_time: 15m}
      - alertname: DisaggRequestsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: disagg, severity: critical}
            exp_annotations:
              summary: "Over 1% of requests fail."
  - interval: 1m
    input_series:
      - series: 'disagg_requests_total{job="disagg", outcome="stop"}'
        values: 0+1000x30
      - series: 'disagg_requests_total{job="disagg", outcome="refused"}'
        values: 0+5x15 125+50x14
    alert_rule_test:
      - {alertname: DisaggRequestsRefused, eval_time: 15m}
      - alertname: DisaggRequestsRefused
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: disagg, severity: warning}
            exp_annotations:
              summary: "Over 1% of requests find a queue full."
  - interval: 1m
    input_series:
      - series: 'disagg_time_to_first_token_seconds_bucket{job="disagg", le="10.0"}'
        values: 0+99x15 1535+50x14
      - series: 'disagg_time_to_first_token_seconds_bucket{job="disagg", le="25.0"}'
        values: 0+100x30
      - series: 'disagg_time_to_first_token_seconds_bucket{job="disagg", le="+Inf"}'
        values: 0+100x30
    alert_rule_test:
      - {alertname: DisaggSlowFirstToken, eval_time: 15m}
      - alertname: DisaggSlowFirstToken
        eval_time: 29m
        exp_alerts:
          - exp_labels: {job: disagg, severity: warning}
            exp_annotations:
              summary: "One request in twenty waits over 10 s for its first token."
  - interval: 1m
    input_series:
      - series: 'disagg_preemptions_total{job="disagg", worker="decode-0"}'
        values: 0+1x15 75+60x14
    alert_rule_test:
      - {alertname: DisaggCacheThrashing, eval_time: 15m}
      - alertname: DisaggCacheThrashing
        eval_time: 29m
        exp_alerts:
          - exp_labels: {job: disagg, severity: warning, worker: decode-0}
            exp_annotations:
              summary: "decode-0 keeps taking the cache from running requests."
  - interval: 1m
    input_series:
      - series: 'disagg_kv_transfer_failures_total{job="disagg", reason="stalled"}'
        values: 0 1x14 2+1x14
    alert_rule_test:
      - {alertname: DisaggTransfersFailing, eval_time: 12m}
      - alertname: DisaggTransfersFailing
        eval_time: 29m
        exp_alerts:
          - exp_labels: {job: disagg, severity: warning, reason: stalled}
            exp_annotations:
              summary: "KV transfers keep failing as stalled, so decode workers compute prompts."
  - interval: 1m
    input_series:
      - series: 'disagg_kv_transfer_failures_total{job="disagg", reason="corrupt"}'
        values: 0x9 1x20
      - series: 'disagg_kv_transfer_failures_total{job="disagg", reason="stalled"}'
        values: 0 1x29
    alert_rule_test:
      - {alertname: DisaggTransferDamaged, eval_time: 9m}
      - alertname: DisaggTransferDamaged
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: disagg, severity: critical, reason: corrupt}
            exp_annotations:
              summary: "A KV transfer was rejected as corrupt: suspect the hardware or the weights."
