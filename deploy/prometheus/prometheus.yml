global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard look for this job's name.
  - job_name: riprap
    static_configs:
      - targets: ["riprap:9930"]
