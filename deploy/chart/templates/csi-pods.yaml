{{- $csi := include "casfs.csi" . | fromJson }}
{{- if $csi.only }}
{{- if not $csi.enabled }}
{{- fail "csi.only with csi.enabled=false would install nothing" }}
{{- end }}
{{- range list "podRestore" "startupTaint" "warm" }}
{{- if get $.Values . }}
{{- fail (printf "%s needs casfs on the host, which csi.only leaves out" .) }}
{{- end }}
{{- end }}
{{- $name := printf "%s-csi" .Release.Name }}
{{- $labels := include "casfs.labels" (list . "csi") }}
{{- $daemon := .Values.daemon | default dict }}
{{- $cache := get $daemon "cache-dir" | default (get $daemon "cache_dir") | default "/var/lib/casfs" | clean }}
{{- $state := get $daemon "state-dir" | default (get $daemon "state_dir") | default (print $cache "-state") | clean }}
{{- $directory := hasPrefix "/" .Values.store }}
# Not in the pod's spec, so that a running driver takes new settings without waiting for its readers.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  plan.json: {{ include "casfs.plan" . | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.installer.maxUnavailable }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "casfs.pod" (list . .Values.installer) | nindent 6 }}
      automountServiceAccountToken: false
      priorityClassName: {{ quote .Values.installer.priorityClassName }}
      # The driver then has the node's role, as the host's service does.
      hostNetwork: true
      # Ten years. The driver exits as soon as no pod has a volume, and to kill it sooner would break their reads.
      terminationGracePeriodSeconds: 315360000
      containers:
        - name: driver
          image: {{ include "casfs.image" . }}
          command: [casfs-host, serve-volumes]
          args:
            - --plan-file=/plan/plan.json
            - --ready-file=/tmp/ready
            {{- if .Values.credentialsSecret }}
            - --credentials=/credentials
            {{- end }}
          env:
            - name: CASFS_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
          {{- if .Values.metrics.expose }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- end }}
          readinessProbe:
            exec:
              command: [test, -e, /tmp/ready]
            periodSeconds: 5
          # The default lies in /dev, which is the host's here.
          terminationMessagePath: /tmp/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $csi.resources }}
          securityContext:
            privileged: true
          volumeMounts:
            - {name: plan, mountPath: /plan, readOnly: true}
            - {name: kubelet, mountPath: {{ quote $csi.kubeletDir }}, mountPropagation: Bidirectional}
            - {name: cache, mountPath: {{ quote $cache }}}
            - {name: state, mountPath: {{ quote $state }}}
            # A container's own /dev lacks the loop devices that the kernel adds later.
            - {name: devices, mountPath: /dev}
            {{- if $directory }}
            - {name: store, mountPath: {{ quote .Values.store }}}
            {{- end }}
            {{- if .Values.credentialsSecret }}
            - {name: credentials, mountPath: /credentials, readOnly: true}
            {{- end }}
      volumes:
        - {name: plan, configMap: {name: {{ $name }}}}
        - {name: kubelet, hostPath: {path: {{ quote $csi.kubeletDir }}, type: Directory}}
        - {name: cache, hostPath: {path: {{ quote $cache }}, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: {{ quote $state }}, type: DirectoryOrCreate}}
        - {name: devices, hostPath: {path: /dev, type: Directory}}
        {{- if $directory }}
        - {name: store, hostPath: {path: {{ quote .Values.store }}, type: Directory}}
        {{- end }}
        {{- with .Values.credentialsSecret }}
        - {name: credentials, secret: {secretName: {{ quote . }}, defaultMode: 0400}}
        {{- end }}
{{- end }}
