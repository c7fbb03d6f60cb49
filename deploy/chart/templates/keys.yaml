{{- $secrets := dict }}
{{- $signing := include "casfs.signing" . | fromJson }}
{{- with $signing.made }}
{{- $_ := set $secrets $signing.secret . }}
{{- end }}
{{- if and .Values.podRestore (not .Values.checkpointKeySecret) }}
{{- $name := include "casfs.checkpointKeySecret" . }}
{{- $found := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- $_ := set $secrets $name ($found | default (dict "checkpoint.key" (randBytes 32 | b64enc))) }}
{{- end }}
{{- range $name, $data := $secrets }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "casfs.labels" (list $ "keys") | nindent 4 }}
  annotations:
    # The store outlives the release, and is of little use without its keys.
    helm.sh/resource-policy: keep
# `helm template` cannot see the cluster, and makes new keys each time. They must not replace these.
immutable: true
data: {{ toJson $data }}
{{- end }}
