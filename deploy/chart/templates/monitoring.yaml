{{- $labels := merge (include "casfs.labels" (list . "monitoring") | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
{{- if not .Values.metrics.expose }}
{{- fail "monitoring.podMonitor needs metrics.expose=true: otherwise the daemon listens on loopback only" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "casfs.labels" (list . (ternary "csi" "installer" (include "casfs.csi" . | fromJson).only)) | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # The rules and the dashboard expect this job, and show the instance.
      relabelings:
        - {targetLabel: job, replacement: casfs}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  casfs.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
