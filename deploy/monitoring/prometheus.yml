# For Compose. Docker's DNS answers `actor` with the address of each replica, and reuses those addresses.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml] # beside this file

scrape_configs:
  - job_name: distrl-learner
    static_configs:
      - targets: ["learner:9100"]

  - job_name: distrl-actor
    dns_sd_configs:
      - {names: [actor], type: A, port: 9100}
