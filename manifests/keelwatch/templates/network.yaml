{{- include "keelwatch.selectPart" . }}
{{- /* What the network audit needs beyond the ClusterRole that audits.yaml gives it. */}}
{{- define "keelwatch.network.optionalRules" -}}
{{- if .Values.network.config.nodeConditions }}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
{{- end -}}

{{- /* Events about nodes are in `default`. They say when a node went NotReady. */}}
{{- define "keelwatch.network.nodeEventRules" -}}
- {apiGroups: [""], resources: [events], verbs: [list]}
{{- end -}}

{{- if .Values.network.enabled }}
{{- if not (has "default" (list .Release.Namespace (include "keelwatch.agents.namespace" .) (include "keelwatch.host.namespace" .))) }}
{{- include "keelwatch.grant" (dict "root" . "job" "network" "namespace" "default" "rules" (include "keelwatch.network.nodeEventRules" .)) }}
{{- end }}
{{- include "keelwatch.agents.grant" (dict "root" . "job" "network") }}
{{- if dig "hostNetwork" true .Values.network.config }}
{{- include "keelwatch.grant" (dict "root" . "job" "network" "namespace" (include "keelwatch.host.namespace" .) "rules" (include "keelwatch.hostAgents.rules" .)) }}
{{- end }}
{{- end }}
