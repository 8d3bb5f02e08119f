{{/* A CronJob for a job. Takes what keelwatch.pod does, and `overlaps` if its runs may. */}}
{{- define "keelwatch.cronJob" -}}
{{- $values := .root.Values -}}
{{- $own := .own | default (get $values .job) -}}
{{- $name := printf "%s-%s" (include "keelwatch.name" .root) .job -}}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "keelwatch.labels" .root | nindent 4 }}
spec:
  schedule: {{ $own.schedule | quote }}
  timeZone: {{ $own.timeZone | quote }}
  suspend: {{ or $own.suspend (dig "watch" "enabled" false $own) }}
  concurrencyPolicy: {{ if .overlaps }}Allow{{ else }}Forbid{{ end }}
  startingDeadlineSeconds: {{ int $values.startingDeadlineSeconds }}
  successfulJobsHistoryLimit: {{ int $values.successfulJobsHistoryLimit }}
  failedJobsHistoryLimit: {{ int $values.failedJobsHistoryLimit }}
  jobTemplate:
    metadata:
      labels: {{- include "keelwatch.labels" .root | nindent 8 }}
    spec:
      activeDeadlineSeconds: {{ int $own.activeDeadlineSeconds }}
      backoffLimit: {{ int (dig "backoffLimit" $values.backoffLimit $own) }}
      template: {{- include "keelwatch.pod" . | nindent 8 }}
{{- end -}}
