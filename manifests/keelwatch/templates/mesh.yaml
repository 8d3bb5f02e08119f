{{- include "keelwatch.selectPart" . }}
{{- /* What the mesh audit needs beyond the ClusterRole that audits.yaml gives it. */}}
{{- define "keelwatch.mesh.issuerRules" -}}
- {apiGroups: [""], resources: [secrets], resourceNames: [linkerd-identity-issuer], verbs: [get]}
{{- end -}}

{{- if .Values.mesh.enabled }}
{{- if .Values.mesh.readIssuer }}
{{- $namespace := .Values.clock.config.linkerdNamespace | default "linkerd" }}
{{- include "keelwatch.grant" (dict "root" . "job" "mesh" "namespace" $namespace "rules" (include "keelwatch.mesh.issuerRules" .)) }}
{{- end }}
{{- end }}
