{{- if .Values.podRestore }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: casfs
  labels: {{- include "casfs.labels" (list . "runtime") | nindent 4 }}
handler: casfs
{{- with .Values.installer.nodeSelector }}
scheduling:
  nodeSelector: {{ toJson . }}
{{- end }}
{{- end }}
