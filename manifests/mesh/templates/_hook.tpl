{{/* Hooks that leave nothing behind. Helm prints the log of a Job that fails. Takes the weight. */}}
{{- define "mesh.hook" -}}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
  helm.sh/hook-output-log-policy: hook-failed
labels: {app.kubernetes.io/name: keelwatch}
{{- end -}}

{{/* Runs keelwatch once, with rights that last as long. Takes root, args, rules and, for a Role, namespace. */}}
{{- define "mesh.job" -}}
{{- $values := .root.Values -}}
{{- $name := printf "keelwatch-%s" .root.Release.Name -}}
{{- $kind := .namespace | empty | ternary "ClusterRole" "Role" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $values.jobNamespace }}
  {{- include "mesh.hook" 0 | nindent 2 }}
{{- range $object := list $kind (printf "%sBinding" $kind) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $name }}
  {{- with $.namespace }}
  namespace: {{ . }}
  {{- end }}
  {{- include "mesh.hook" (eq $object $kind | ternary 0 1) | nindent 2 }}
{{- if eq $object $kind }}
rules: {{- $.rules | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $values.jobNamespace }}}]
{{- end }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ $values.jobNamespace }}
  {{- include "mesh.hook" 2 | nindent 2 }}
spec:
  activeDeadlineSeconds: 240
  backoffLimit: 0
  template:
    metadata:
      labels: {app.kubernetes.io/name: keelwatch, sidecar.istio.io/inject: "false"}
      annotations: {linkerd.io/inject: disabled}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      imagePullSecrets: {{ toJson $values.imagePullSecrets }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      securityContext: {runAsNonRoot: true, {{ if $values.fixedUser }}runAsUser: 65532, runAsGroup: 65532, {{ end }}seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: keelwatch
          image: {{ printf "%s:%s" (required "set image.repository" $values.image.repository) ($values.image.tag | default .root.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args: {{ append .args (printf "--linkerd-namespace=%s" $values.linkerdNamespace) | toJson }}
          env: [{name: KEELWATCH_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          resources: {requests: {cpu: 20m, memory: 64Mi}, limits: {memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end -}}
