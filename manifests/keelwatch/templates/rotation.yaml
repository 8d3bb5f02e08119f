{{- include "keelwatch.selectPart" . }}
{{- define "keelwatch.rotation.clusterRules" -}}
{{ include "keelwatch.clusterRules" (dict "root" . "job" "certs") }}
- {apiGroups: [""], resources: [nodes, namespaces], verbs: [get, list]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [linkerd-config], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
- {apiGroups: [""], resources: [pods, persistentvolumeclaims, configmaps], verbs: [list]}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
{{- $kind := or (empty .Values.rotation.id) (eq .Values.rotation.kind "mesh-anchor") | ternary "leaves" .Values.rotation.kind }}
{{- if or (has "--secrets" (concat .Values.rotation.args .Values.rotation.runArgs .Values.renewal.args)) (not (has $kind (list "root-ca" "leaves"))) }}
- {apiGroups: [""], resources: [secrets], verbs: [list]}
{{- end }}
- {apiGroups: [apps], resources: [deployments, daemonsets, statefulsets], verbs: [list]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [kube-controller-manager], verbs: [patch]}
{{- if eq $kind "front-proxy-ca" }}
- {apiGroups: [""], resources: [services], verbs: [get]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
{{- end }}
{{- if ne $kind "leaves" }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [apps], resources: [deployments, daemonsets, statefulsets], verbs: [patch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info], verbs: [get, patch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get, delete]}
- {apiGroups: [""], resources: [secrets], resourceNames: [kubeadm-certs], verbs: [delete]}
{{- end }}
{{- end -}}

{{- define "keelwatch.rotation.meshRules" -}}
- {apiGroups: [""], resources: [namespaces], verbs: [get]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [keelwatch-rotation, kube-root-ca.crt], verbs: [list]}
- {apiGroups: [""], resources: [pods, persistentvolumeclaims, services], verbs: [list]}
- {apiGroups: [""], resources: [pods/eviction, pods/portforward], verbs: [get, create]}
- {apiGroups: [apps], resources: [deployments, daemonsets, statefulsets], verbs: [list, patch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
- {apiGroups: [cert-manager.io], resources: [certificates, issuers, clusterissuers], verbs: [list]}
- {apiGroups: [trust.cert-manager.io], resources: [bundles], verbs: [list]}
- {apiGroups: [multicluster.linkerd.io], resources: [links], verbs: [list]}
- {apiGroups: [workload.linkerd.io], resources: [externalworkloads], verbs: [list]}
{{- end -}}

{{- define "keelwatch.rotation.linkerdRules" -}}
- {apiGroups: [""], resources: [configmaps], resourceNames: [linkerd-identity-trust-roots, linkerd-config], verbs: [get, patch]}
- {apiGroups: [""], resources: [secrets], verbs: [get, create, patch]}
- {apiGroups: [""], resources: [events], verbs: [list]}
- {apiGroups: [cert-manager.io], resources: [certificates/status], verbs: [update]}
{{- end -}}

{{- /* Whether the runner starts Jobs on the hosts. It is empty if not. */}}
{{- define "keelwatch.rotation.needsHosts" -}}
{{- if or .Values.renewal.enabled (ne .Values.rotation.kind "mesh-anchor") }}true{{ end -}}
{{- end -}}

{{- define "keelwatch.rotation.ownRules" -}}
{{- if include "keelwatch.rotation.needsHosts" . -}}
- {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, deletecollection]}
- {apiGroups: [""], resources: [events], verbs: [list]}
- {apiGroups: [""], resources: [pods/log, pods/attach], verbs: [get, create]}
{{ end -}}
- {apiGroups: [""], resources: [configmaps, secrets], verbs: [create, get, patch, delete]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update, delete]}
{{- end -}}

{{- /* Whether this release holds a rotation or the renewal. It is empty if not. */}}
{{- define "keelwatch.rotates" -}}
{{- if or .Values.rotation.id .Values.renewal.enabled }}true{{ end -}}
{{- end -}}

{{- /* The rotation's values, with a root CA's as they were before there were kinds, so that an upgrade starts no Job. */}}
{{- define "keelwatch.rotation.values" -}}
{{- $values := deepCopy .Values.rotation -}}
{{- if eq $values.kind "root-ca" -}}
{{- $values = omit (set $values "until" ($values.until | default "pods-trust-both-cas")) "kind" -}}
{{- end -}}
{{ toJson $values }}
{{- end -}}

{{- /* Only the rotation's own values start a Job: no other change may replace a runner, or retry a failed stage. */}}
{{- define "keelwatch.rotation.job" -}}
{{ include "keelwatch.name" . }}-{{ .Values.rotation.action }}-{{ include "keelwatch.rotation.values" . | sha256sum | trunc 8 }}
{{- end -}}

{{- define "keelwatch.rotation.installedPod" -}}
{{- with and .Values.rotation.id (lookup "batch/v1" "Job" .Release.Namespace (include "keelwatch.rotation.job" .)) -}}
{{ toJson .spec.template }}
{{- end -}}
{{- end -}}

{{- with include "keelwatch.rotation.values" . | fromJson }}
{{- if include "keelwatch.rotates" $ }}
{{- range $job := include "keelwatch.jobs" $ | splitList " " }}
{{- if (get $.Values $job).enabled }}{{ fail (printf "a rotation needs a release of its own, with %s.enabled false" $job) }}{{ end }}
{{- end }}
{{- $namespace := include "keelwatch.rotation.namespace" $ }}
{{- $name := printf "%s-rotation" (include "keelwatch.name" $) }}
{{- $needsHosts := include "keelwatch.rotation.needsHosts" $ | empty | not }}
{{- $isMesh := and .id (eq (.kind | default "") "mesh-anchor") }}
{{- /* A runner with Jobs on the hosts amounts to root on every node, so it stays on the control plane. */}}
{{- $placement := dict "nodeSelector" (dict "node-role.kubernetes.io/control-plane" "") "tolerations" (list (dict "operator" "Exists" "effect" "NoSchedule")) }}
{{- if not $needsHosts }}{{ $placement = dict }}{{ end }}
{{- /* It holds the record and the keys, so it is kept. One that `keelwatch rotate` made is left as it is. */}}
{{- $owner := lookup "v1" "Namespace" "" $namespace | dig "metadata" "labels" (dict "app.kubernetes.io/instance" $.Release.Name) }}
{{- if and $.Values.agents.createNamespace (eq (get $owner "app.kubernetes.io/instance") $.Release.Name) }}
{{- include "keelwatch.namespace" (dict "root" $ "name" $namespace "level" (ternary "privileged" "restricted" $needsHosts) "keep" true) }}
{{- end }}
{{- if $needsHosts }}
{{- include "keelwatch.admission" (dict "root" $ "namespaces" (list $namespace) "tasks" (dict "rotation" (list "certs" "survey" "rotate"))) }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "keelwatch.labels" $ | nindent 4 }}
{{- $rules := list }}
{{- if $needsHosts }}{{ $rules = append $rules (include "keelwatch.rotation.clusterRules" $) }}{{ end }}
{{- if $isMesh }}
{{- $rules = append $rules (include "keelwatch.rotation.meshRules" $) }}
{{- $linkerd := $.Values.clock.config.linkerdNamespace | default "linkerd" }}
{{- include "keelwatch.grant" (dict "root" $ "job" "rotation" "namespace" $linkerd "rules" (include "keelwatch.rotation.linkerdRules" $)) }}
{{- end }}
{{- include "keelwatch.grant" (dict "root" $ "job" "rotation" "rules" (join "\n" $rules)) }}
{{- include "keelwatch.grant" (dict "root" $ "job" "rotation" "namespace" $namespace "rules" (include "keelwatch.rotation.ownRules" $)) }}
{{- if eq (.kind | default "") "service-account-key" }}
{{- /* The runner's own token is from the key that it drops. */}}
{{- $rule := printf "- {apiGroups: [\"\"], resources: [serviceaccounts/token], resourceNames: [%s], verbs: [create]}" $name }}
{{- include "keelwatch.grant" (dict "root" $ "job" "rotation" "namespace" $.Release.Namespace "rules" $rule) }}
{{- end }}
{{- with $.Values.renewal }}
{{- if .enabled }}
{{- $args := list "rotate" "run" "leaves" "--yes" (printf "--namespace=%s" $namespace) (printf "--if-expiring-within=%s" .expiringWithin) }}
{{- $args = concat $args (.window | empty | ternary list (list (printf "--window=%s" .window))) .args }}
---
{{ include "keelwatch.cronJob" (dict "root" $ "job" "renewal" "account" $name "args" $args "placement" $placement) }}
{{- end }}
{{- end }}
{{- if .id }}
{{- $until := .until | empty | ternary list (list (printf "--until=%s" .until)) }}
{{- $flags := dict "run" (concat (list "--yes") $until .args .runArgs) "rollback" (prepend .args "--yes") "abort" list }}
{{- $args := concat (compact (list "rotate" .action .kind)) (list (printf "--id=%s" .id) (printf "--namespace=%s" $namespace)) (get $flags .action) }}
{{- $pod := include "keelwatch.pod" (dict "root" $ "job" "rotation" "account" $name "args" $args "placement" $placement) }}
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
{{- end }}
