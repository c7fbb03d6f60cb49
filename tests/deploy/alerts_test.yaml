# For `promtool test rules`: the node `bad` has every trouble and the node `good` has none.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="casfs", instance="bad"}', values: 0x30}
      - {series: 'up{job="casfs", instance="good"}', values: 1x30}
      - {series: 'casfs_errors_total{instance="bad", kind="read"}', values: 0+1x30}
      - {series: 'casfs_errors_total{instance="bad", kind="damaged"}', values: 0+1x30}
      - {series: 'casfs_errors_total{instance="bad", kind="gc"}', values: 0+1x30}
      - {series: 'casfs_errors_total{instance="bad", kind="disk"}', values: 0+1x30}
      - {series: 'casfs_errors_total{instance="bad", kind="store"}', values: 0+20x30}
      - {series: 'casfs_errors_total{instance="good", kind="read"}', values: 3x30}
      - {series: 'casfs_errors_total{instance="good", kind="store"}', values: 0+5x30}
      - {series: 'casfs_store_requests_total{instance="bad"}', values: 0+100x30}
      - {series: 'casfs_store_requests_total{instance="good"}', values: 0+100x30}
      - {series: 'casfs_waiting_reads{instance="bad"}', values: 4x30}
      - {series: 'casfs_waiting_reads{instance="good"}', values: 4x30}
      - {series: 'casfs_tier_hits_total{instance="bad", tier="store"}', values: 9x30}
      - {series: 'casfs_tier_hits_total{instance="good", tier="store"}', values: 0+9x30}
      - {series: 'casfs_evicted_bytes_total{instance="bad"}', values: 0+100x30}
      - {series: 'casfs_evicted_bytes_total{instance="good"}', values: 0+1x30}
      - {series: 'casfs_cache_limit_bytes{instance="bad", tier="disk"}', values: 500x30}
      - {series: 'casfs_cache_limit_bytes{instance="good", tier="disk"}', values: 500x30}
      - {series: 'casfs_restarts_total{instance="bad"}', values: 0+1x30}
      - {series: 'casfs_restarts_total{instance="good"}', values: 0x15 1x14}
      - {series: 'casfs_snapshotter_layers_total{instance="bad", outcome="store_unreachable"}', values: 0+1x30}
      - {series: 'casfs_snapshotter_layers_total{instance="bad", outcome="untrusted"}', values: 0+1x30}
      - {series: 'casfs_snapshotter_layers_total{instance="good", outcome="unindexed"}', values: 0+1x30}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{instance="bad"}', value: 11}]
