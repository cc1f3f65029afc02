apiVersion: 1
providers:
  - name: streamens
    type: file
    options: {path: /etc/grafana/dashboards}
