# A Prometheus that scrapes one gateway. Start it with:
#   prometheus --config.file monitoring/prometheus.yaml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: llama-gateway
    static_configs:
      - targets: ["127.0.0.1:8080"]
    # If the gateway has an API key, put it in a file and name that file here.
    # authorization:
    #   credentials_file: /run/secrets/llama-api-key
