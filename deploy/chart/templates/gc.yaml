{{- with .Values.gc }}
{{- if .schedule }}
{{- if not (regexMatch "^(s3|az|gs)://" $.Values.store) }}
{{- fail "gc.schedule needs an s3://, az:// or gs:// store: for a directory, run `casfs gc` on a machine that has it" }}
{{- end }}
{{- $args := list "gc" (print "--store=" $.Values.store) (print "--grace=" .grace) }}
{{- with .keepLast }}{{ $args = append $args (print "--keep-last=" (int .)) }}{{ end }}
{{- with .keepWithin }}{{ $args = append $args (print "--keep-within=" .) }}{{ end }}
{{- range .keepTags }}{{ $args = append $args (print "--keep-tag=" .) }}{{ end }}
{{- range .match }}{{ $args = append $args (print "--match=" .) }}{{ end }}
{{- if and (or .match .keepTags) (not (or .keepLast .keepWithin)) }}
{{- fail "gc.match and gc.keepTags need gc.keepLast or gc.keepWithin" }}
{{- end }}
{{- if and (or .keepLast .keepWithin) (not .match) }}
{{- fail "gc.keepLast and gc.keepWithin need gc.match, to say which tags may be removed: ['*'] is every tag of every name" }}
{{- end }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $.Release.Name }}-gc
  labels: {{- include "casfs.labels" (list $ "gc") | nindent 4 }}
spec:
  schedule: {{ quote .schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # The next run finishes what a failed one began.
      backoffLimit: 0
      template:
        metadata:
          labels: {{ merge (include "casfs.labels" (list $ "gc") | fromYaml) (.podLabels | default dict) | toJson }}
        spec:
          {{- include "casfs.pod" (list $ .) | nindent 10 }}
          restartPolicy: Never
          {{- with .serviceAccountName }}
          serviceAccountName: {{ quote . }}
          {{- end }}
          volumes:
            - {name: tmp, emptyDir: {}}
          {{- include "casfs.network.init" $ | nindent 10 }}
          containers:
            - name: gc
              image: {{ include "casfs.image" $ }}
              command: [casfs]
              # Kubernetes reads $$ as $, and would expand $(NAME).
              args: {{ toJson $args | replace "$" "$$" }}
              env: {{- include "casfs.network.env" $ | nindent 16 }}
                {{- /* gc writes a tag anew if that is set again during its removal, and must then sign it. */}}
                {{- if or .keepLast .keepWithin }}
                {{- include "casfs.trust.env" $ | nindent 16 }}
                {{- include "casfs.signing.env" (list $ "gc, to remove tags,") | nindent 16 }}
                {{- end }}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
              {{- with .credentialsSecret }}
              envFrom:
                - secretRef: {name: {{ quote . }}}
              {{- end }}
              terminationMessagePolicy: FallbackToLogsOnError
              resources: {{ toJson .resources }}
              securityContext:
                runAsNonRoot: true
                runAsUser: 65534
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
                seccompProfile: {type: RuntimeDefault}
{{- end }}
{{- end }}
