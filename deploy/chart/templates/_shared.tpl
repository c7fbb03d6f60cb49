{{/* The labels that select one component's pods. Takes (list $ COMPONENT). */}}
{{- define "casfs.labels" -}}
app.kubernetes.io/name: casfs
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "casfs.image" -}}
{{- $repository := required "set image.repository to where you pushed the image built from deploy/Containerfile" .Values.image.repository }}
{{- printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{/* What both kinds of pod have in their spec. Takes (list $ SECTION-OF-VALUES). */}}
{{- define "casfs.pod" -}}
enableServiceLinks: false
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
