{{- include "keelwatch.selectPart" . }}
{{- if not (or (eq .Values.part "rotation") (include "keelwatch.rotates" .)) }}
# `keelwatch results record-change` fills it, and the audits read it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "keelwatch.name" . }}-changes
  namespace: {{ .Release.Namespace }}
  labels: {{- include "keelwatch.labels" . | nindent 4 }}
  {{- include "keelwatch.filledByJobs" . | nindent 2 }}
{{- end }}
