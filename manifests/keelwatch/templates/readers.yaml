{{- include "keelwatch.selectPart" . }}
{{- define "keelwatch.readers.rules" -}}
{{- range (.Files.Get "audits.json" | fromJson).audits }}
{{- if .readOnly }}
{{ join "\n" .clusterRules }}
{{- end }}
{{- end }}
{{- include "keelwatch.clock.optionalRules" . }}
{{ include "keelwatch.clock.leaseRules" . }}
# For `rotate plan` and `rotate status`.
- {apiGroups: [""], resources: [configmaps], resourceNames: [keelwatch-rotation], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [keelwatch-rotation], verbs: [get]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list]}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
{{- end -}}

{{- with .Values.readers }}
{{- include "keelwatch.grant" (dict "root" $ "job" "readers" "subjects" . "rules" (include "keelwatch.readers.rules" $)) }}
{{- end }}
