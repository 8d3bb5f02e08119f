{{/* Whoever may create Jobs in a namespace can read its Secrets. Takes root, key, given and suffix. */}}
{{- define "keelwatch.apart" -}}
{{- $namespace := .given | default (printf "%s-%s" .root.Release.Namespace .suffix) -}}
{{- if eq $namespace .root.Release.Namespace }}{{ fail (printf "%s must not be the release's own namespace, which holds the Git credentials" .key) }}{{ end -}}
{{- $namespace -}}
{{- end -}}

{{- define "keelwatch.agents.namespace" -}}
{{- include "keelwatch.apart" (dict "root" . "key" "agents.namespace" "given" .Values.agents.namespace "suffix" "agents") -}}
{{- end -}}

{{- define "keelwatch.host.namespace" -}}
{{- $namespace := include "keelwatch.apart" (dict "root" . "key" "agents.hostNamespace" "given" .Values.agents.hostNamespace "suffix" "host") -}}
{{- if eq $namespace (include "keelwatch.agents.namespace" .) }}{{ fail "agents.hostNamespace must differ from agents.namespace, which is restricted" }}{{ end -}}
{{- $namespace -}}
{{- end -}}

{{- define "keelwatch.rotation.namespace" -}}
{{- include "keelwatch.apart" (dict "root" . "key" "rotation.namespace" "given" .Values.rotation.namespace "suffix" "rotation") -}}
{{- end -}}

{{/* Takes root, name and level, and `keep` for one that outlives the release. */}}
{{- define "keelwatch.namespace" }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .name }}
  labels: {{- include "keelwatch.labels" .root | nindent 4 }}
    pod-security.kubernetes.io/enforce: {{ .level }}
  annotations:
    linkerd.io/inject: disabled
    {{- if .keep }}
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
    {{- end }}
{{- end -}}

{{- define "keelwatch.nodeJobs.rules" -}}
- {apiGroups: [batch], resources: [jobs], verbs: [create, get, deletecollection]}
- {apiGroups: [""], resources: [pods, events], verbs: [list]}
{{- end -}}

{{- define "keelwatch.hostAgents.rules" -}}
{{ include "keelwatch.nodeJobs.rules" . }}
- {apiGroups: [batch], resources: [jobs], verbs: [patch]}
- {apiGroups: [apps], resources: [daemonsets], verbs: [create, get]}
- {apiGroups: [""], resources: [pods/attach], verbs: [get, create]}
{{- end -}}

{{- define "keelwatch.agents.rules" -}}
{{ include "keelwatch.hostAgents.rules" . }}
- {apiGroups: [""], resources: [services], verbs: [create, get]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [kube-root-ca.crt], verbs: [get]}
{{- end -}}

{{/* Lets a job run agents on the pod network. Takes root and job. */}}
{{- define "keelwatch.agents.grant" -}}
{{- include "keelwatch.grant" (dict "root" .root "job" .job "namespace" (include "keelwatch.agents.namespace" .root) "rules" (include "keelwatch.agents.rules" .root)) -}}
{{- end -}}
