# prometheus --config.file=deploy/prometheus/prometheus.yaml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # One job for each fleet: `disagg serve`, which also speaks for the workers, and every sidecar.
  - job_name: disagg
    static_configs:
      - targets: ["127.0.0.1:8000"]
