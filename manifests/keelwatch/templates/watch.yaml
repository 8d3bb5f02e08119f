{{- include "keelwatch.selectPart" . }}
{{- $watch := .Values.network.watch }}
{{- if and .Values.network.enabled $watch.enabled }}
{{- $name := include "keelwatch.name" . }}
{{- /* It is the network audit, so it has that job's account, parking place and heartbeat. */}}
{{- $args := list "watch" "--fail-on=never" (printf "--park-in=%s-parked-network" $name) (printf "--duration=%s" $watch.duration) }}
{{- with $watch.metricsPort }}{{ $args = append $args (printf "--metrics-address=:%d" (int .)) }}{{ end }}
{{- $env := include "keelwatch.audit.env" (dict "root" . "job" "network") }}
{{- $own := merge (deepCopy $watch) (pick .Values.network "resources") }}
{{- /* A watch on a node that dies is replaced soon after that is noticed, and not five minutes later. */}}
{{- $tolerations := list }}
{{- range list "unreachable" "not-ready" }}
{{- $tolerations = append $tolerations (dict "key" (print "node.kubernetes.io/" .) "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 5) }}
{{- end }}
{{- $placement := dict "tolerations" (concat $tolerations .Values.tolerations) }}
{{ include "keelwatch.cronJob" (dict "root" . "job" "watch" "placement" $placement "own" $own "overlaps" true "account" (printf "%s-network" $name) "args" $args "env" $env) }}
{{- if $watch.podMonitor.enabled }}
{{- if not $watch.metricsPort }}{{ fail "network.watch.podMonitor needs network.watch.metricsPort" }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-watch
  namespace: {{ .Release.Namespace }}
  labels: {{- include "keelwatch.labels" . | nindent 4 }}
    {{- with $watch.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ quote .Release.Name }}, app.kubernetes.io/component: watch}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $watch.podMonitor.interval | quote }}
      honorLabels: true
      metricRelabelings: {{ toJson $watch.podMonitor.metricRelabelings }}
{{- end }}
{{- end }}
