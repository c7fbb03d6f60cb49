{{- if not (include "casfs.csi" . | fromJson).only }}
{{- $pod := deepCopy .Values.installer }}
{{- with .Values.startupTaint }}
{{- $_ := set $pod "tolerations" (append $pod.tolerations (dict "key" . "operator" "Exists")) }}
{{- end }}
# This pod only installs the host's service and keeps it up to date. Mounts do not depend on it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-installer
  labels: {{- include "casfs.labels" (list . "installer") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "casfs.labels" (list . "installer") | nindent 6 }}
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.installer.maxUnavailable }}
  template:
    metadata:
      labels: {{- include "casfs.labels" (list . "installer") | nindent 8 }}
    spec:
      {{- include "casfs.pod" (list . $pod) | nindent 6 }}
      automountServiceAccountToken: {{ not (empty (or .Values.startupTaint .Values.podRestore)) }}
      {{- if or .Values.startupTaint .Values.podRestore }}
      serviceAccountName: {{ .Release.Name }}-installer
      {{- end }}
      priorityClassName: {{ quote .Values.installer.priorityClassName }}
      # The host's root is reached through PID 1. A hostPath volume of / would copy every mount of the node into the pod.
      hostPID: true
      # The pod's address is then the node's, where the daemon serves its metrics.
      hostNetwork: true
      containers:
        - name: installer
          image: {{ include "casfs.image" . }}
          command: [casfs-host, install]
          args:
            - --root=/proc/1/root
            - --every=60
            - --ready-file=/tmp/ready
            {{- with .Values.startupTaint }}
            - --remove-taint={{ . }}
            {{- end }}
            {{- if .Values.credentialsSecret }}
            - --credentials=/credentials
            {{- end }}
            {{- if .Values.podRestore }}
            - --checkpoint-key=/checkpoint-key/checkpoint.key
            {{- end }}
          env:
            # In the pod's spec and not in a ConfigMap, so that a change rolls out a few nodes at a time.
            # Kubernetes reads $$ as $, and would expand $(NAME).
            - name: CASFS_HOST_PLAN
              value: {{ include "casfs.plan" . | replace "$" "$$" | quote }}
            - name: CASFS_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            - name: CASFS_HOST_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          {{- if .Values.metrics.expose }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- end }}
          readinessProbe:
            exec:
              command: [test, -e, /tmp/ready]
            periodSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.installer.resources }}
          securityContext:
            privileged: true
      {{- $secrets := dict }}
      {{- with .Values.credentialsSecret }}{{ $_ := set $secrets "credentials" . }}{{ end }}
      {{- if .Values.podRestore }}{{ $_ := set $secrets "checkpoint-key" (include "casfs.checkpointKeySecret" .) }}{{ end }}
      {{- with $secrets }}
          volumeMounts:
            {{- range $name, $_ := . }}
            - {name: {{ $name }}, mountPath: /{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        {{- range $name, $secret := . }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}, defaultMode: 0400}}
        {{- end }}
      {{- end }}
{{- end }}
