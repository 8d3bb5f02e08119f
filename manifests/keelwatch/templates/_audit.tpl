{{/* What every scheduled audit has: an account, a place to park results, and a CronJob. Takes root and job. */}}
{{- define "keelwatch.audit" -}}
{{- $name := printf "%s-%s" (include "keelwatch.name" .root) .job -}}
{{- $parked := printf "%s-parked-%s" (include "keelwatch.name" .root) .job -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "keelwatch.labels" .root | nindent 4 }}
---
# Made here because RBAC cannot limit `create` to one name. The Job fills it while Git is down.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $parked }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "keelwatch.labels" .root | nindent 4 }}
  {{- include "keelwatch.filledByJobs" . | nindent 2 }}
{{- $rules := list (dict "apiGroups" (list "") "resources" (list "configmaps") "resourceNames" (list $parked) "verbs" (list "get" "update")) }}
{{- $changes := printf "%s-changes" (include "keelwatch.name" .root) }}
{{- $rules = append $rules (dict "apiGroups" (list "") "resources" (list "configmaps") "resourceNames" (list $changes) "verbs" (list "get")) }}
{{- include "keelwatch.grant" (dict "root" .root "job" .job "namespace" .root.Release.Namespace "rules" (toYaml $rules)) }}
---
{{- /* Findings go to Git. Only a job that could not be done fails the Job. */}}
{{- $args := list "audit" .job "--fail-on=never" (printf "--park-in=%s" $parked) }}
{{ include "keelwatch.cronJob" (dict "root" .root "job" .job "account" $name "args" $args "env" (include "keelwatch.audit.env" .)) }}
{{- end -}}

{{- define "keelwatch.audit.env" -}}
- name: KEELWATCH_NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
{{- with .root.Values.alerts.secret }}
- name: KEELWATCH_NOTIFY_URL
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: notify-url, optional: true}}
- name: KEELWATCH_ALERTMANAGER_URL
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: alertmanager-url, optional: true}}
- name: KEELWATCH_HEARTBEAT_URL
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: heartbeat-url-{{ $.job }}, optional: true}}
{{- end }}
{{- end -}}
