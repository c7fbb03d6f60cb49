{{/* The values under `signing`, as JSON, with the chart's own key filled in. `made` is then the data of its Secret. */}}
{{- define "casfs.signing" -}}
{{- /* Every template must see the same new key, so the first one to ask leaves the answer among the values. */}}
{{- if not (hasKey .Values "_signing") }}
{{- $signing := mergeOverwrite (dict "enabled" true "secret" "" "trust" "") (deepCopy (.Values.signing | default dict)) }}
{{- if not $signing.enabled }}
{{- if or $signing.secret $signing.trust }}
{{- fail "signing.enabled is false, so signing.secret and signing.trust would not be used: remove them, or turn it on" }}
{{- end }}
{{- else if not $signing.trust }}
{{- if $signing.secret }}
{{- fail "signing.secret needs its public half in signing.trust: --set-file signing.trust=NAME.pub" }}
{{- end }}
{{- $name := printf "%s-signing-key" .Release.Name }}
{{- $made := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $made }}
{{- $key := genPrivateKey "ed25519" }}
{{- $made = dict "signing.key" (b64enc $key) "signing.pub" (include "casfs.publicHalf" $key | b64enc) }}
{{- else if not (get $made "signing.pub") }}
{{- fail (printf "the Secret %s has no signing.pub: if it is yours, set signing.secret and signing.trust" $name) }}
{{- end }}
{{- $signing = dict "secret" $name "trust" (get $made "signing.pub" | b64dec) "made" $made }}
{{- end }}
{{- $_ := set .Values "_signing" $signing }}
{{- end }}
{{- get .Values "_signing" | toJson }}
{{- end }}

{{/* The public half of an Ed25519 key, in PEM. Helm can derive it only as part of a certificate. */}}
{{- define "casfs.publicHalf" -}}
{{- $certificate := regexReplaceAll "-----[A-Z ]+-----|\\s" (genCAWithKey "casfs" 1 .).Cert "" | b64dec }}
{{- /* RFC 8410: these 12 bytes, and the key's 32, are its SubjectPublicKeyInfo. */}}
{{- $header := b64dec "MCowBQYDK2VwAyEA" }}
{{- $key := (splitn $header 2 $certificate)._1 | trunc 32 }}
{{- printf "-----BEGIN PUBLIC KEY-----\n%s\n-----END PUBLIC KEY-----\n" (print $header $key | b64enc) }}
{{- end }}

{{/* The `env` entry for a pod that checks signatures. */}}
{{- define "casfs.trust.env" -}}
{{- with (include "casfs.signing" . | fromJson).trust }}
- {name: CASFS_TRUST, value: {{ toJson . }}}
{{- end }}
{{- end }}

{{/* The `env` entry for a pod that writes names. Takes (list $ WHAT-WRITES). */}}
{{- define "casfs.signing.env" -}}
{{- $signing := include "casfs.signing" (first .) | fromJson }}
{{- if $signing.secret }}
- name: CASFS_SIGNING_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote $signing.secret }}, key: signing.key}
{{- else if $signing.trust }}
{{- fail (printf "%s must sign what it writes: set signing.secret to a Secret with a trusted key in signing.key" (last .)) }}
{{- end }}
{{- end }}

{{- define "casfs.checkpointKeySecret" -}}
{{ .Values.checkpointKeySecret | default (printf "%s-checkpoint-key" .Release.Name) }}
{{- end }}
