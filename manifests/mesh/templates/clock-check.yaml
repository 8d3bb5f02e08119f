{{- define "mesh.clockRules" -}}
- {apiGroups: [""], resources: [nodes], verbs: [list]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [linkerd-config], verbs: [get]}
{{- end -}}

{{- /* Until Linkerd is there, so that a second try is checked too, and an unhealthy cluster can still have its mesh fixed. */}}
{{- if and (eq .Values.step "clock-check") (not (lookup "v1" "ConfigMap" .Values.linkerdNamespace "linkerd-config")) }}
{{- $args := concat (list "audit" "clock" "--no-store" "--cluster=this" "--fail-on=unknown") .Values.clockArgs }}
{{ include "mesh.job" (dict "root" . "args" $args "rules" (include "mesh.clockRules" .)) }}
{{- end }}
