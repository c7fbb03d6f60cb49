{{- if or .Values.startupTaint .Values.podRestore }}
{{- $role := printf "%s-%s-installer" .Release.Namespace .Release.Name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-installer
  labels: {{- include "casfs.labels" (list . "installer") | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "casfs.labels" (list . "installer") | nindent 4 }}
rules:
  {{- if .Values.startupTaint }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  {{- end }}
  {{- if .Values.podRestore }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- include "casfs.labels" (list . "installer") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-installer, namespace: {{ quote .Release.Namespace }}}
{{- end }}
