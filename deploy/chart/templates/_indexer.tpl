{{/* What the indexer's pod and its Jobs' pods share. It ends inside the one container's `env`. */}}
{{- define "casfs.indexer.pod" -}}
{{- $directory := hasPrefix "/" .Values.store }}
{{- include "casfs.pod" (list . .Values.indexer) }}
{{- if .Values.indexer.hostNetwork }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
securityContext:
  # A directory store belongs to the nodes' root.
  runAsUser: {{ ternary 0 65534 $directory }}
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- if $directory }}
  - {name: store, hostPath: {path: {{ quote .Values.store }}, type: DirectoryOrCreate}}
  {{- end }}
{{- include "casfs.network.init" . }}
containers:
  - name: casfs
    image: {{ include "casfs.image" . }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      {{- if $directory }}
      - {name: store, mountPath: /store}
      {{- end }}
    {{- with .Values.indexer.credentialsSecret }}
    envFrom:
      - secretRef: {name: {{ quote . }}}
    {{- end }}
    env:
      - {name: HOME, value: /tmp}
      - {name: CASFS_STORE, value: {{ ternary "/store" .Values.store $directory | replace "$" "$$" | quote }}}
      {{- include "casfs.network.env" . | nindent 6 }}
      {{- include "casfs.trust.env" . | nindent 6 }}
{{- end }}

{{/* A Job without its name and arguments. One that has failed is tried again once it has been removed, an hour later. */}}
{{- define "casfs.indexer.job" -}}
metadata:
  labels: {{- include "casfs.labels" (list . "indexer-job") | nindent 4 }}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 21600
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{ merge (include "casfs.labels" (list . "indexer-job") | fromYaml) (.Values.indexer.podLabels | default dict) | toJson }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ .Release.Name }}-indexer-job
      automountServiceAccountToken: false
      {{- include "casfs.indexer.pod" . | nindent 6 }}
            {{- include "casfs.signing.env" (list . "the indexer") | nindent 12 }}
          command: [casfs]
          resources: {{ toJson .Values.indexer.resources }}
{{- end }}
