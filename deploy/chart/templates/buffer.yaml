{{- if .Values.buffer.replicas }}
{{- /* A class's value cannot be changed, so another priority is another class. */}}
{{- $class := printf "%s-%s-buffer%d" .Release.Namespace .Release.Name (int .Values.buffer.priority) }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $class }}
  labels: {{- include "casfs.labels" (list . "buffer") | nindent 4 }}
value: {{ .Values.buffer.priority }}
preemptionPolicy: Never
description: Placeholders that keep spare nodes running and give way to every other pod.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-buffer
  labels: {{- include "casfs.labels" (list . "buffer") | nindent 4 }}
spec:
  replicas: {{ .Values.buffer.replicas }}
  # A rolling update would start machines only to hold the surge.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "casfs.labels" (list . "buffer") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "casfs.labels" (list . "buffer") | nindent 8 }}
    spec:
      {{- include "casfs.pod" (list . .Values.buffer) | nindent 6 }}
      automountServiceAccountToken: false
      priorityClassName: {{ $class }}
      # The pod that pre-empts this one waits until it is gone.
      terminationGracePeriodSeconds: 0
      containers:
        - name: placeholder
          # The installer has brought this image to the node already.
          image: {{ include "casfs.image" . }}
          command: [sleep, infinity]
          # A GPU's request must equal its limit.
          resources:
            requests: {{ toJson .Values.buffer.resources }}
            limits: {{ toJson .Values.buffer.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
