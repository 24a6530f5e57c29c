global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: flowsieve
    # Docker answers this name with the address of each running copy of the detector, the router and incidents.
    dns_sd_configs:
      - { names: [flowsieve-metrics], type: A, port: 9464, refresh_interval: 5s }
