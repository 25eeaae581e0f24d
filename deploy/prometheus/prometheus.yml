# Scrapes one keepwire on this machine. The token file holds an operator's token.
rule_files: [alerts.yml, intake-alerts.yml]
scrape_configs:
  - job_name: keepwire
    scrape_interval: 15s
    authorization:
      credentials_file: /etc/prometheus/keepwire.token
    static_configs:
      - targets: ["127.0.0.1:6002"]
