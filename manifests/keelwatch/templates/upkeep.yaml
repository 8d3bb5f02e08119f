{{- include "keelwatch.selectPart" . }}
{{- /* These two talk only to Git and the forge, so they have no role and no API token. */}}
{{- if .Values.review.enabled }}
{{- if not (or .Values.review.secret (hasPrefix "http" .Values.results.url) (empty .Values.results.url)) }}
{{- fail "over SSH, reviews need a token of their own: set review.secret, or review.enabled to false" }}
{{- end }}
---
{{ include "keelwatch.cronJob" (dict "root" . "job" "review" "args" (list "review") "env" (include "keelwatch.review.env" .)) }}
{{- end }}
{{- if .Values.prune.enabled }}
---
{{ include "keelwatch.cronJob" (dict "root" . "job" "prune" "args" (list "results" "prune")) }}
{{- end }}

{{- define "keelwatch.review.env" -}}
{{- with .Values.review.secret }}
- name: KEELWATCH_FORGE_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- end -}}
