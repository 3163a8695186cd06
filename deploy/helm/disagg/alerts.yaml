# The chart puts its release's job in place of this one.
groups:
  - name: disagg
    rules:
      - alert: DisaggGatewayDown
        expr: >-
          up{job="disagg"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
      - alert: DisaggFleetUnseen
        expr: >-
          absent(disagg_workers_wanted{job="disagg"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No fleet reports: disagg serve is down, is not scraped, or has no nodes."
      - alert: DisaggNotServing
        expr: >-
          max by (job) (disagg_gateway_ready{job="disagg"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No gateway has a decode worker to send requests to."
      - alert: DisaggWorkersMissing
        expr: >-
          sum by (job, role) (disagg_workers{job="disagg", state="ready"})
          < sum by (job, role) (disagg_workers_wanted{job="disagg"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Fewer {{ $labels.role }} workers are ready than were asked for."
      - alert: DisaggWorkersRestarting
        expr: >-
          sum by (job) (increase(disagg_worker_restarts_total{job="disagg"}[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Workers have restarted three times or more in 15 minutes."
      - alert: DisaggControllerLost
        expr: >-
          disagg_controller_connected{job="disagg"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not hear the controller, so it learns of no new worker."
      - alert: DisaggRequestsFailing
        expr: >-
          sum by (job) (rate(disagg_requests_total{job="disagg", outcome="error"}[5m]))
          / sum by (job) (rate(disagg_requests_total{job="disagg"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of requests fail."
      - alert: DisaggRequestsRefused
        expr: >-
          sum by (job) (rate(disagg_requests_total{job="disagg", outcome="refused"}[5m]))
          / sum by (job) (rate(disagg_requests_total{job="disagg"}[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of requests find a queue full."
      - alert: DisaggSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
          sum by (job, le) (rate(disagg_time_to_first_token_seconds_bucket{job="disagg"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits over 10 s for its first token."
      - alert: DisaggCacheThrashing
        expr: >-
          sum by (job, worker) (rate(disagg_preemptions_total{job="disagg"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps taking the cache from running requests."
      - alert: DisaggTransfersFailing
        expr: >-
          sum by (job, reason) (rate(disagg_kv_transfer_failures_total{job="disagg", reason!~"corrupt|mismatch"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "KV transfers keep failing as {{ $labels.reason }}, so decode workers compute prompts."
      - alert: DisaggTransferDamaged
        expr: >-
          sum by (job, reason) (increase(disagg_kv_transfer_failures_total{job="disagg", reason=~"corrupt|mismatch"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A KV transfer was rejected as {{ $labels.reason }}: suspect the hardware or the weights."
