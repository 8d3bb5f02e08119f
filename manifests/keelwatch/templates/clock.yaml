{{- include "keelwatch.selectPart" . }}
{{- /* What the clock audit needs beyond the ClusterRole that audits.yaml gives it. */}}
{{- define "keelwatch.clock.optionalRules" -}}
{{- if .Values.clock.config.agents }}
- {apiGroups: [""], resources: [services], resourceNames: [kubernetes], verbs: [get]}
{{- end }}
{{- end -}}

{{- define "keelwatch.clock.leaseRules" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
{{- end -}}

{{- if .Values.clock.enabled }}
{{- include "keelwatch.grant" (dict "root" . "job" "clock" "namespace" "kube-node-lease" "rules" (include "keelwatch.clock.leaseRules" .)) }}
{{- if .Values.clock.config.agents }}
{{- include "keelwatch.agents.grant" (dict "root" . "job" "clock") }}
{{- end }}
{{- end }}
