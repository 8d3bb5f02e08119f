{{- include "keelwatch.selectPart" . }}
{{- $sweepsHosts := and .Values.network.enabled (dig "hostNetwork" true .Values.network.config) }}
{{- $readsHosts := and .Values.certs.enabled .Values.certs.config.hosts }}
{{- $runsAgents := or .Values.network.enabled (and .Values.clock.enabled .Values.clock.config.agents) }}
{{- $namespace := include "keelwatch.agents.namespace" . }}
{{- $onHost := include "keelwatch.host.namespace" . }}

{{- if and $runsAgents .Values.agents.createNamespace }}
{{- include "keelwatch.namespace" (dict "root" . "name" $namespace "level" "restricted") }}
{{- end }}
{{- if and (or $sweepsHosts $readsHosts) .Values.agents.createNamespace }}
{{- /* No lower level allows the host's network or files. */}}
{{- include "keelwatch.namespace" (dict "root" . "name" $onHost "level" "privileged") }}
{{- end }}
{{- if or $runsAgents $readsHosts }}
{{- $tasks := dict "clock" (list "agent") "network" (list "agent") "certs" (list "certs") }}
{{- include "keelwatch.admission" (dict "root" . "namespaces" (list $namespace $onHost) "tasks" $tasks) }}
{{- end }}

{{- if and $runsAgents .Values.agents.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "keelwatch.name" . }}-agents
  namespace: {{ $namespace }}
  labels: {{- include "keelwatch.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: keelwatch, app.kubernetes.io/component: agent}
  policyTypes: [Ingress, Egress]
  # Peers on the host network have node addresses, which no selector names.
  ingress:
    - ports:
        {{- /* A watch takes one of the three ports above that of a sweep. */}}
        {{- range $step := until 4 }}
        - {protocol: TCP, port: {{ min 65535 (add $.Values.agents.port $step) }}}
        - {protocol: UDP, port: {{ min 65535 (add $.Values.agents.port $step) }}}
        {{- end }}
  # A policy that blocked a probe would be reported as a fault.
  egress: [{}]
{{- end }}
