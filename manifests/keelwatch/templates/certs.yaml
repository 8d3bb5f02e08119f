{{- include "keelwatch.selectPart" . }}
{{- /* What the certs audit needs beyond the ClusterRole that audits.yaml gives it. */}}
{{- define "keelwatch.certs.optionalRules" -}}
{{- if .Values.certs.config.secrets }}
# RBAC cannot limit this to one type, so it is the right to read every Secret.
- {apiGroups: [""], resources: [secrets], verbs: [list]}
# For what a rotation left behind.
- {apiGroups: [""], resources: [configmaps], verbs: [list]}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
- {apiGroups: [cert-manager.io], resources: [certificates], verbs: [list]}
{{- end }}
{{- if .Values.certs.config.hosts }}
- {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
{{- end }}
{{- end -}}

{{- define "keelwatch.certs.hostRules" -}}
{{ include "keelwatch.nodeJobs.rules" . }}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
{{- end -}}

{{- if .Values.certs.enabled }}
{{- if .Values.certs.config.hosts }}
{{- include "keelwatch.grant" (dict "root" . "job" "certs" "namespace" (include "keelwatch.host.namespace" .) "rules" (include "keelwatch.certs.hostRules" .)) }}
{{- end }}
{{- end }}
