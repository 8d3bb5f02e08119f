{{- define "keelwatch.rotation.clusterRules" -}}
{{ include "keelwatch.clusterRules" (dict "root" . "job" "certs") }}
- {apiGroups: [""], resources: [nodes, namespaces], verbs: [get, list]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [linkerd-config], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
- {apiGroups: [""], resources: [pods, persistentvolumeclaims, configmaps], verbs: [list]}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
{{- if has "--secrets" (concat .Values.rotation.args .Values.rotation.runArgs) }}
- {apiGroups: [""], resources: [secrets], verbs: [list]}
{{- end }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [apps], resources: [deployments, daemonsets, statefulsets], verbs: [list, patch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info], verbs: [get, patch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get, delete]}
- {apiGroups: [""], resources: [secrets], resourceNames: [kubeadm-certs], verbs: [delete]}
{{- end -}}

{{- define "keelwatch.rotation.ownRules" -}}
- {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, deletecollection]}
- {apiGroups: [""], resources: [events], verbs: [list]}
- {apiGroups: [""], resources: [pods/log, pods/attach], verbs: [get, create]}
- {apiGroups: [""], resources: [configmaps, secrets], verbs: [create, get, patch, delete]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, update, delete]}
{{- end -}}

{{- /* Only the rotation's own values start a Job: no other change may replace a runner, or retry a failed stage. */}}
{{- define "keelwatch.rotation.job" -}}
{{ include "keelwatch.name" . }}-{{ .Values.rotation.action }}-{{ toJson .Values.rotation | sha256sum | trunc 8 }}
{{- end -}}

{{- define "keelwatch.rotation.installedPod" -}}
{{- with and .Values.rotation.id (lookup "batch/v1" "Job" .Release.Namespace (include "keelwatch.rotation.job" .)) -}}
{{ toJson .spec.template }}
{{- end -}}
{{- end -}}

{{- with .Values.rotation }}
{{- if .id }}
{{- range $job := include "keelwatch.jobs" $ | splitList " " }}
{{- if (get $.Values $job).enabled }}{{ fail (printf "a rotation needs a release of its own, with %s.enabled false" $job) }}{{ end }}
{{- end }}
{{- $namespace := include "keelwatch.rotation.namespace" $ }}
{{- $flags := dict "run" (concat (list "--yes" (printf "--until=%s" .until)) .args .runArgs) "rollback" (prepend .args "--yes") "abort" list }}
{{- $args := concat (list "rotate" .action (printf "--id=%s" .id) (printf "--namespace=%s" $namespace)) (get $flags .action) }}
{{- $name := printf "%s-rotation" (include "keelwatch.name" $) }}
{{- /* The runner holds the CA's key, so it stays on the control plane. */}}
{{- $placement := dict "nodeSelector" (dict "node-role.kubernetes.io/control-plane" "") "tolerations" (list (dict "operator" "Exists" "effect" "NoSchedule")) }}
{{- $pod := include "keelwatch.pod" (dict "root" $ "job" "rotation" "account" $name "args" $args "placement" $placement) }}
{{- /* It holds the record and the keys, so it is kept. One that `keelwatch rotate` made is left as it is. */}}
{{- $owner := lookup "v1" "Namespace" "" $namespace | dig "metadata" "labels" (dict "app.kubernetes.io/instance" $.Release.Name) }}
{{- if and $.Values.agents.createNamespace (eq (get $owner "app.kubernetes.io/instance") $.Release.Name) }}
{{- include "keelwatch.namespace" (dict "root" $ "name" $namespace "level" "privileged" "keep" true) }}
{{- end }}
{{- include "keelwatch.admission" (dict "root" $ "namespaces" (list $namespace) "tasks" (dict "rotation" (list "certs" "survey" "rotate"))) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "keelwatch.labels" $ | nindent 4 }}
{{- include "keelwatch.grant" (dict "root" $ "job" "rotation" "rules" (include "keelwatch.rotation.clusterRules" $)) }}
{{- include "keelwatch.grant" (dict "root" $ "job" "rotation" "namespace" $namespace "rules" (include "keelwatch.rotation.ownRules" $)) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # The same values give the same Job, which has already run. It has no TTL for that reason.
  name: {{ include "keelwatch.rotation.job" $ }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "keelwatch.labels" $ | nindent 4 }}
    app.kubernetes.io/component: rotation
spec:
  activeDeadlineSeconds: {{ int .activeDeadlineSeconds }}
  # A runner that is killed is followed by another. A stage that fails waits for a person.
  backoffLimit: 3
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {operator: In, values: [1]}}
  template: {{- include "keelwatch.rotation.installedPod" $ | default $pod | nindent 4 }}
{{- end }}
{{- end }}
