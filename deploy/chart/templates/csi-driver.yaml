{{- if (include "casfs.csi" . | fromJson).enabled }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: casfs
  labels: {{- include "casfs.labels" (list . "csi") | nindent 4 }}
spec:
  attachRequired: false
  # The pod's namespace decides which names it may mount.
  podInfoOnMount: true
  volumeLifecycleModes: [Ephemeral]
  fsGroupPolicy: None
{{- end }}
