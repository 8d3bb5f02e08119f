{{/* Objects are named after the release: keelwatch-clock, or prod-keelwatch-clock. */}}
{{- define "keelwatch.name" -}}
{{- ternary .Release.Name (printf "%s-keelwatch" .Release.Name) (contains "keelwatch" .Release.Name) | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{- define "keelwatch.labels" -}}
app.kubernetes.io/name: keelwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* A rotation's Job keeps the image that it began with, and so must the Jobs that it starts. */}}
{{- define "keelwatch.image" -}}
{{- with include "keelwatch.rotation.installedPod" . -}}
{{ (first (fromJson .).spec.containers).image }}
{{- else -}}
{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end -}}

{{/* Binds a job's ServiceAccount to new rules. Takes root, job, rules; for a Role, namespace; and for others than the job, subjects. */}}
{{- define "keelwatch.grant" -}}
{{- $account := printf "%s-%s" (include "keelwatch.name" .root) .job -}}
{{- $kind := .namespace | empty | ternary "ClusterRole" "Role" -}}
{{- /* Outside our namespace, the name must not clash with a release of the same name elsewhere. */ -}}
{{- $name := eq (.namespace | default "") .root.Release.Namespace | ternary $account (printf "%s:%s" .root.Release.Namespace $account) -}}
{{- range $object := list $kind (printf "%sBinding" $kind) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $name }}
  {{- with $.namespace }}
  namespace: {{ . }}
  {{- end }}
  labels: {{- include "keelwatch.labels" $.root | nindent 4 }}
{{- if eq $object $kind }}
rules: {{- $.rules | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name | quote }}}
subjects: {{ $.subjects | default (list (dict "kind" "ServiceAccount" "name" $account "namespace" $.root.Release.Namespace)) | toJson }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The name of every scheduled job, separated by spaces. */}}
{{- define "keelwatch.jobs" -}}
{{- range (.Files.Get "audits.json" | fromJson).audits }}{{ .name }} {{ end -}}
review prune
{{- end -}}

{{/* The ClusterRole rules that an audit has with default settings. Takes root and job. */}}
{{- define "keelwatch.clusterRules" -}}
{{- range (.root.Files.Get "audits.json" | fromJson).audits }}{{ if eq .name $.job }}{{ join "\n" .clusterRules }}{{ end }}{{ end -}}
{{- end -}}

{{/* Lets two releases share one values file, by turning off what the other one has. Every template begins with it. */}}
{{- define "keelwatch.selectPart" -}}
{{- if eq .Values.part "audits" }}
{{- $_ := set .Values.rotation "id" "" }}
{{- $_ := set .Values.renewal "enabled" false }}
{{- else if eq .Values.part "rotation" }}
{{- $_ := set .Values "readers" list }}
{{- range $job := include "keelwatch.jobs" . | splitList " " }}{{ $_ := set (get $.Values $job) "enabled" false }}{{ end }}
{{- end }}
{{- end -}}

{{/* Jobs fill the object, so Flux must not put it back as the chart has it. Argo CD leaves alone what a chart does not set. */}}
{{- define "keelwatch.filledByJobs" -}}
annotations: {helm.toolkit.fluxcd.io/driftDetection: disabled}
{{- end -}}
