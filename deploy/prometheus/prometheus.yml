# Scrapes one coordinator. docs/monitoring.md says how to make the token.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: muster
    scrape_interval: 15s
    authorization:
      credentials_file: viewer.token
    static_configs:
      - targets: ["127.0.0.1:7471"]
    # For a coordinator with --tls-dir:
    # scheme: https
    # tls_config: {ca_file: ca.crt}
