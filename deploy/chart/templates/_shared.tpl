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

{{/* The `env` entries with which a pod reaches the store and registries. */}}
{{- define "casfs.network.env" -}}
{{- /* With --reuse-values, an upgrade from a chart that had no `proxy` gets no default for it. */}}
{{- $proxy := .Values.proxy | default dict }}
{{- with .Values.s3.region }}
- {name: AWS_DEFAULT_REGION, value: {{ quote . }}}
{{- end }}
{{- with .Values.s3.endpoint }}
- {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
{{- end }}
{{- with $proxy.url }}
- {name: HTTPS_PROXY, value: {{ replace "$" "$$" . | quote }}}
- {name: HTTP_PROXY, value: {{ replace "$" "$$" . | quote }}}
{{- end }}
{{- if or $proxy.url $proxy.noProxy }}
{{- /* A pod's own credentials come from these addresses, which a proxy would answer for itself. */}}
{{- $direct := regexSplit "[\\s,]+" (print ($proxy.noProxy | default "") ",169.254.169.254,169.254.170.23,metadata.google.internal") -1 }}
- {name: NO_PROXY, value: {{ compact $direct | join "," | replace "$" "$$" | quote }}}
{{- end }}
{{- if .Values.ca }}
{{- range list "SSL_CERT_FILE" "REQUESTS_CA_BUNDLE" "AWS_CA_BUNDLE" }}
- {name: {{ . }}, value: /tmp/ca.pem}
{{- end }}
{{- end }}
{{- end }}

{{/* For a pod with the volume `tmp`: joins the private CA to the public ones, which the variables above would hide. */}}
{{- define "casfs.network.init" -}}
{{- with .Values.ca }}
initContainers:
  - name: ca
    image: {{ include "casfs.image" $ }}
    command: [casfs-host, write-ca-bundle, /tmp/ca.pem]
    env:
      - {name: CASFS_HOST_CA, value: {{ toJson . }}}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
    terminationMessagePolicy: FallbackToLogsOnError
    resources:
      requests: {cpu: 10m, memory: 64Mi}
    securityContext:
      runAsNonRoot: true
      runAsUser: 65534
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
{{- end }}
{{- end }}

{{/* The values under `csi`, as JSON. With --reuse-values, an upgrade from a chart that had none gets no defaults. */}}
{{- define "casfs.csi" -}}
{{- $resources := dict "requests" (dict "cpu" "100m" "memory" "512Mi") }}
{{- $defaults := dict "enabled" true "only" false "kubeletDir" "/var/lib/kubelet" "resources" $resources }}
{{- $csi := mergeOverwrite $defaults (deepCopy (.Values.csi | default dict)) }}
{{- $grants := list }}
{{- range $namespace, $names := $csi.allow }}
{{- range $names }}{{ $grants = append $grants (printf "%s=%s" $namespace .) }}{{ end }}
{{- end }}
{{- set $csi "grants" (join "," $grants) | toJson }}
{{- end }}

{{/* What deploy/installer/plan.py reads. */}}
{{- define "casfs.plan" -}}
{{- $_ := required "set store to the store that holds your indexed images, such as s3://bucket/casfs" .Values.store }}
{{- $plan := pick .Values "store" "s3" "ca" "proxy" "daemon" "warm" "prefix" "containerd" "metrics" "podRestore" }}
{{- $_ := set $plan "trust" (include "casfs.signing" . | fromJson).trust }}
{{- set $plan "csi" (pick (include "casfs.csi" . | fromJson) "enabled" "only" "kubeletDir" "grants") | toJson }}
{{- end }}
