# Prometheus alert rules. They expect the scrape job to be named casfs.
groups:
  - name: casfs
    rules:
      - alert: CasfsDown
        expr: up{job="casfs"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "casfs on {{ $labels.instance }} does not answer"
          description: Containers there may hang on files that are not cached. See `systemctl status casfs`.
      - alert: CasfsReadsFailing
        expr: increase(casfs_errors_total{kind="read"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Containers on {{ $labels.instance }} got I/O errors"
          description: The store was out of reach past the read time-out, or is damaged. Run `casfs doctor` and `casfs verify`.
      - alert: CasfsImageInUseCollected
        expr: increase(casfs_errors_total{kind="gc"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "gc is removing an image that {{ $labels.instance }} uses and cannot keep"
          description: Give the image a name with `casfs tag` before gc deletes it. The daemon's log has the command.
      - alert: CasfsReadsStalled
        expr: casfs_waiting_reads > 0 unless ignoring (tier) rate(casfs_tier_hits_total{tier="store"}[2m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Reads on {{ $labels.instance }} wait and the store answers none"
          description: They will fail at the read time-out. Run `casfs doctor` on the node.
      - alert: CasfsStoreFailing
        expr: rate(casfs_errors_total{kind="store"}[5m]) / ignoring (kind) rate(casfs_store_requests_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of store requests from {{ $labels.instance }} fail"
          description: Retries hide this from containers, at the cost of time. Check credentials, throttling and the network.
      - alert: CasfsDamagedData
        expr: increase(casfs_errors_total{kind="damaged"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Data failed its check on {{ $labels.instance }}"
          description: It was not served. Run `casfs cache verify` on the node, and `casfs verify` on the store.
      - alert: CasfsCacheWritesFailing
        expr: increase(casfs_errors_total{kind="disk"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The cache on {{ $labels.instance }} cannot be written"
          description: Reads work but are not kept. Free some disk space, or lower cache-size.
      - alert: CasfsCacheThrashing
        expr: increase(casfs_evicted_bytes_total[1h]) > ignoring (tier) casfs_cache_limit_bytes{tier="disk"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} evicts more than its whole cache in an hour"
          description: The images in use do not fit. Raise cache-size.
      - alert: CasfsCrashing
        expr: increase(casfs_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The serving process on {{ $labels.instance }} keeps dying"
          description: Mounts survive this, but reads stall each time. See `journalctl -u casfs`.
      - alert: CasfsUntrustedRecords
        expr: increase(casfs_snapshotter_layers_total{outcome="untrusted"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} pulled whole layers because the store's records lack a trusted signature"
          description: Either an indexer lacks the key, or someone has changed the store. Run `casfs verify`.
      - alert: CasfsPullsNotLazy
        expr: increase(casfs_snapshotter_layers_total{outcome="store_unreachable"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} pulled whole layers because the store was out of reach"
          description: Pods start, but slowly. Run `casfs doctor` on the node.
