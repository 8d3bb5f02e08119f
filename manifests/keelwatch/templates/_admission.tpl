{{/*
Pins what this release's ServiceAccounts may create in the namespaces of per-node pods.
Takes root, namespaces, and tasks: for each job, which of agent, certs, survey and rotate it may run.
*/}}
{{- define "keelwatch.admission" -}}
{{- $root := .root -}}
{{- if $root.Values.agents.admissionPolicy }}
{{- if semverCompare "<1.30.0-0" $root.Capabilities.KubeVersion.Version }}
{{- fail "agents.admissionPolicy needs Kubernetes 1.30. Read what you give up in docs/security.md, then set it to false" }}
{{- end }}
{{- $name := printf "%s.%s" (include "keelwatch.name" $root) $root.Release.Namespace }}
{{- $tasks := dict }}
{{- range $job, $allowed := .tasks }}
{{- $_ := set $tasks (printf "system:serviceaccount:%s:%s-%s" $root.Release.Namespace (include "keelwatch.name" $root) $job) $allowed }}
{{- end }}
{{- $resources := dict "jobs" "batch" "services" "" }}
{{- range .tasks }}{{ if has "agent" . }}{{ $_ := set $resources "daemonsets" "apps" }}{{ end }}{{ end }}
{{- range $resource, $group := $resources }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $resource }}.{{ $name }}
  labels: {{- include "keelwatch.labels" $root | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $.namespaces }}}]
    resourceRules:
      - {apiGroups: [{{ quote $group }}], apiVersions: [v1], resources: [{{ $resource }}], operations: [CREATE, UPDATE]}
  matchConditions:
    - {name: coordinator, expression: {{ printf "request.userInfo.username in %s" (keys $tasks | sortAlpha | toJson) | quote }}}
  {{- include (printf "keelwatch.admission.%s" $resource) (dict "root" $root "tasks" $tasks) | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $resource }}.{{ $name }}
  labels: {{- include "keelwatch.labels" $root | nindent 4 }}
spec:
  policyName: {{ $resource }}.{{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
{{- end -}}

{{/* With outside addresses, a Service could draw other pods' traffic to an agent. */}}
{{- define "keelwatch.admission.services" -}}
validations:
  - message: the Service must be a plain ClusterIP
    expression: object.spec.type == 'ClusterIP' && !has(object.spec.externalIPs)
{{- end -}}

{{/* A DaemonSet never ends by itself, so it must belong to a Job. */}}
{{- define "keelwatch.admission.daemonsets" -}}
{{ include "keelwatch.admission.jobs" . }}
  - message: a DaemonSet must run agents, and be owned by a Job
    expression: variables.task == 'agent' && object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'Job')
{{- end -}}

{{- define "keelwatch.admission.jobs" -}}
variables:
  - {name: pod, expression: object.spec.template.spec}
  - {name: container, expression: "variables.pod.containers[0]"}
  - {name: args, expression: "variables.container.?args.orValue([])"}
  - {name: volumes, expression: "variables.pod.?volumes.orValue([])"}
  - name: task
    expression: >-
      size(variables.args) == 6 && variables.args[0] == 'agent' && variables.args[1] == '--stdin'
      && variables.args.all(arg, arg.matches('^(agent|--stdin|--(name|port|address|lifetime)=.*)$')) ? 'agent'
      : size(variables.args) == 2 && variables.args[0] == 'on-node' && variables.args[1] != 'agent' ? variables.args[1] : ''
  - {name: rotates, expression: "variables.task in ['survey', 'rotate']"}
  - name: paths
    expression: >-
      variables.task == 'agent' ? [] : ['/etc/kubernetes', '/var/lib/kubelet/pki']
      + (variables.task == 'rotate' ? ['/var/lib/keelwatch'] : variables.task == 'certs' ? ['/var/lib/kubelet/pod-resources'] + ['/var/lib/rancher/k3s', '/var/lib/rancher/rke2'] : [])
validations:
  - message: the pod must have one container, of the chart's image
    expression: >-
      size(variables.pod.containers) == 1 && !has(variables.pod.initContainers)
      && variables.container.image == {{ include "keelwatch.image" .root | toJson }}
  - message: the command must be one that this job is meant to run
    expression: >-
      variables.task in {{ toJson .tasks }}[request.userInfo.username]
      && !has(variables.container.command) && !has(variables.container.lifecycle) && !has(variables.container.workingDir)
      && !has(variables.container.startupProbe) && !has(variables.container.livenessProbe) && !has(variables.container.readinessProbe)
      && variables.container.terminationMessagePath == '/dev/termination-log'
  - message: the environment must be keelwatch's own
    expression: >-
      !has(variables.container.envFrom) && variables.container.?env.orValue([]).all(variable,
      variable.name in ['NODE_NAME', 'POD_IPS', 'KEELWATCH_AGENT_TOKEN', 'KEELWATCH_NODE_ADDRESS', 'KEELWATCH_ORDER']
      && (!has(variable.valueFrom) || has(variable.valueFrom.fieldRef)))
  - message: the volumes must be those that this command needs
    expression: >-
      variables.volumes.all(volume, has(volume.hostPath) ? volume.hostPath.path in variables.paths
      : variables.rotates && has(volume.secret) && volume.secret.secretName == 'keelwatch-rotation')
      && variables.container.?volumeMounts.orValue([]).all(mount,
      !has(mount.subPath) && !has(mount.subPathExpr) && !has(mount.mountPropagation)
      && (variables.task == 'rotate' || mount.?readOnly.orValue(false))
      && variables.volumes.exists(volume, volume.name == mount.name
      && mount.mountPath == (has(volume.hostPath) ? '/host' + volume.hostPath.path : '/keys')))
  - message: the privileges must be those that this command needs
    expression: >-
      (variables.rotates || !variables.pod.?hostPID.orValue(false) && !variables.container.?securityContext.?privileged.orValue(false))
      && variables.container.?securityContext.?capabilities.?add.orValue([]).all(it, variables.task == 'certs' && it == 'DAC_READ_SEARCH')
      && (variables.task != 'agent' || variables.pod.?securityContext.?runAsNonRoot.orValue(false)
      && variables.container.?securityContext.?runAsNonRoot.orValue(true))
      && variables.container.?securityContext.?readOnlyRootFilesystem.orValue(false)
      && !variables.pod.?automountServiceAccountToken.orValue(true)
      && !variables.pod.?hostIPC.orValue(false) && !has(variables.container.ports) && !has(variables.pod.resourceClaims)
  # An annotation can make a webhook add containers to the pod.
  - message: the pod must have no annotations but keelwatch's own
    expression: >-
      object.spec.template.metadata.?annotations.orValue({}).all(key, key.startsWith('autopilot.gke.io/')
      || key == 'linkerd.io/inject' && object.spec.template.metadata.annotations[key] == 'disabled')
{{- end -}}
