{{- include "keelwatch.selectPart" . }}
{{- $results := .Values.results }}
{{- $url := required "set results.url to the Git repo that will hold the results" $results.url }}
{{- if regexMatch "^https?://[^/]*@" $url }}
{{- fail "results.url must hold no credentials: put the token in the Secret that results.secret names" }}
{{- end }}
{{- if not (regexMatch "^((https?|ssh|git)://|[^/:]+:[^/])" $url) }}
{{- fail "results.url must be an HTTPS or SSH URL: a path would vanish with the pod" }}
{{- end }}
{{- $agents := dict "namespace" (include "keelwatch.agents.namespace" .) "hostNamespace" (include "keelwatch.host.namespace" .) "port" (int .Values.agents.port) "pullPolicy" .Values.image.pullPolicy "labels" list "pullSecrets" list }}
{{- range $key, $value := .Values.agents.labels }}{{ $_ := set $agents "labels" (append $agents.labels (printf "%s=%v" $key $value)) }}{{ end }}
{{- range .Values.imagePullSecrets }}{{ $_ := set $agents "pullSecrets" (append $agents.pullSecrets .name) }}{{ end }}
{{- with .Values.agents.priorityClassName }}{{ $_ := set $agents "priorityClass" . }}{{ end }}
{{- range $section, $quantities := .Values.agents.resources }}
{{- range $name, $quantity := $quantities }}{{ $_ := set $agents $section (append (get $agents $section | default list) (printf "%s=%v" $name $quantity)) }}{{ end }}
{{- end }}
{{- if not .Values.fixedUser }}{{ $_ := set $agents "fixedUser" false }}{{ end }}
{{- $cluster := required "set cluster to a name for this cluster, such as prod" .Values.cluster }}
{{- $config := dict "cluster" $cluster "results" $url "image" (include "keelwatch.image" .) "agents" $agents "forge" .Values.review.forge }}
{{- $config = merge $config (pick .Values "report" "waivers") }}
{{- range $job := include "keelwatch.jobs" . | splitList " " }}{{ $_ := set $config $job (get $.Values $job).config }}{{ end }}
{{- with $results.branch }}{{ $_ := set $config "branch" . }}{{ end }}
{{- with $results.user }}{{ $_ := set $config "git" (dict "user" .) }}{{ end }}
{{- $alerts := dict }}
{{- with .Values.alerts.pushgateway }}{{ $_ := set $alerts "pushgateway" . }}{{ end }}
{{- with .Values.alerts.alertmanagers }}{{ $_ := set $alerts "alertmanagerUrl" (join "," .) }}{{ end }}
{{- if ne .Values.alerts.notifyOn "fail" }}{{ $_ := set $alerts "notifyOn" .Values.alerts.notifyOn }}{{ end }}
{{- with $alerts }}{{ $_ := set $config "alerts" . }}{{ end }}
{{- $changes := printf "%s-changes" (include "keelwatch.name" .) }}
{{- if and (ne $changes "keelwatch-changes") (not (include "keelwatch.rotates" .)) }}{{ $_ := set $config "changesIn" $changes }}{{ end }}
{{- if or (ne .Values.part "rotation") (include "keelwatch.rotates" .) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "keelwatch.name" . }}-config
  namespace: {{ .Release.Namespace }}
  labels: {{- include "keelwatch.labels" . | nindent 4 }}
    app.kubernetes.io/component: {{ include "keelwatch.rotates" . | empty | ternary "config" "rotation-config" }}
data:
  # The pipelines use it too. It therefore names no file of the pod's, and is JSON for jq to read.
  config.yaml: | {{- toPrettyJson $config | nindent 4 }}
  {{- with .Values.network.nwpdConfig }}
  nwpd.yaml: | {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
