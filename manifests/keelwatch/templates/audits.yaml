{{- include "keelwatch.selectPart" . }}
{{- /* The cluster rules that an audit's settings add. Takes root and job. */}}
{{- define "keelwatch.optionalRules" -}}
{{- if has .job (list "clock" "network" "certs") }}{{ include (printf "keelwatch.%s.optionalRules" .job) .root }}{{ end }}
{{- with .root.Values.alerts }}{{ if or .secret .alertmanagers .pushgateway }}
# A receiver that is a Service is found without DNS.
- {apiGroups: [""], resources: [services], verbs: [get]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
{{- end }}{{ end }}
{{- end -}}

{{- /* audits.json is the program's own list of audits, which ci/schemas writes. */}}
{{- range (.Files.Get "audits.json" | fromJson).audits }}
{{- if (get $.Values .name).enabled }}
{{- $own := dict "root" $ "job" .name }}
---
{{ include "keelwatch.audit" $own }}
{{- $rules := print (join "\n" .clusterRules) (include "keelwatch.optionalRules" $own) }}
{{- include "keelwatch.grant" (dict "root" $ "job" .name "rules" $rules) }}
{{- end }}
{{- end }}
