{{- if .Values.indexer.namespaces }}
{{- if hasPrefix "http" .Values.store }}
{{- fail "the indexer cannot write to an http(s) store: set store to the bucket behind it" }}
{{- end }}
{{- $name := printf "%s-indexer" .Release.Name }}
{{- $labels := include "casfs.labels" (list . "indexer") }}
{{- $job := include "casfs.indexer.job" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (fromYaml $labels) (.Values.indexer.podLabels | default dict) | toJson }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "casfs.indexer.pod" . | nindent 6 }}
            # Kubernetes reads $$ as $, and would expand $(NAME).
            - {name: CASFS_JOB, value: {{ toJson $job | replace "$" "$$" | quote }}}
          command: [python3, -m, deploy.indexing]
          args:
            - --parallel={{ .Values.indexer.parallel }}
            {{- range .Values.indexer.namespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- range .Values.indexer.options }}
            - {{ printf "--index-option=%s" . | quote }}
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
{{- /* The Jobs parse what any pod's owner has pushed, so their account has no rights in the cluster. */}}
{{- range list $name (printf "%s-job" $name) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $.Values.indexer.serviceAccountAnnotations }}
{{- end }}
{{- $roles := list (list .Release.Namespace $name (list (list "batch" "jobs" "create" "list") (list "" "secrets" "create"))) }}
{{- range uniq .Values.indexer.namespaces }}
{{- $rules := list (list "" "pods" "list" "watch") (list "" "secrets" "get") }}
{{- $roles = append $roles (list . (printf "%s-%s-pods" $.Release.Namespace $name) $rules) }}
{{- end }}
{{- range $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ index . 1 }}
  namespace: {{ first . | quote }}
  labels: {{- $labels | nindent 4 }}
rules:
  {{- range last . }}
  - {apiGroups: [{{ first . | quote }}], resources: [{{ index . 1 }}], verbs: {{ slice . 2 | toJson }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ index . 1 }}
  namespace: {{ first . | quote }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ index . 1 }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
