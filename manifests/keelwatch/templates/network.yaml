{{- /* What the network audit needs beyond the ClusterRole that audits.yaml gives it. */}}
{{- define "keelwatch.network.optionalRules" -}}
{{- if .Values.network.config.nodeConditions }}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
{{- end -}}

{{- if .Values.network.enabled }}
{{- include "keelwatch.agents.grant" (dict "root" . "job" "network") }}
{{- if dig "hostNetwork" true .Values.network.config }}
{{- include "keelwatch.grant" (dict "root" . "job" "network" "namespace" (include "keelwatch.host.namespace" .) "rules" (include "keelwatch.hostAgents.rules" .)) }}
{{- end }}
{{- end }}
