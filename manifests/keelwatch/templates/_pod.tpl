{{/* A pod with the config and the Git credentials. Takes root, job, args and, if it needs them, account, env, placement and own values. */}}
{{- define "keelwatch.pod" -}}
{{- $values := .root.Values -}}
{{- $own := .own | default (get $values .job) -}}
metadata:
  labels: {{- include "keelwatch.labels" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .job }}
    sidecar.istio.io/inject: "false"
  annotations:
    # A proxy would keep the Job from ending, and needs the very clocks and certificates under audit.
    linkerd.io/inject: disabled
    {{- if .overlaps }}
    # One such pod is always running, and would otherwise keep its node from being removed.
    cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    {{- end }}
spec:
  {{- with .account }}
  serviceAccountName: {{ . }}
  {{- else }}
  automountServiceAccountToken: false
  {{- end }}
  restartPolicy: Never
  enableServiceLinks: false
  dnsPolicy: {{ $values.dnsPolicy | default (include "keelwatch.pod.dnsPolicy" .) }}
  {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
  {{- with get ($.placement | default dict) $key | default (get $values $key) }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  securityContext:
    runAsNonRoot: true
    {{- if $values.fixedUser }}
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    {{- end }}
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: keelwatch
      image: {{ include "keelwatch.image" .root | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args: {{ append .args "--config=/etc/keelwatch/config/config.yaml" | toJson }}
      {{- with $own.metricsPort }}
      ports: [{name: metrics, containerPort: {{ int . }}}]
      {{- end }}
      env:
        {{- include "keelwatch.pod.env" .root | nindent 8 }}
        {{- with .env }}
        {{- trim . | nindent 8 }}
        {{- end }}
        {{- with $values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      resources: {{- toYaml ($own.resources | default $values.resources) | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: config, mountPath: /etc/keelwatch/config, readOnly: true}
        {{- if $values.results.secret }}
        - {name: git, mountPath: /etc/keelwatch/git, readOnly: true}
        {{- end }}
        {{- if $values.results.caConfigMap }}
        - {name: git-ca, mountPath: /etc/keelwatch/git-ca, readOnly: true}
        {{- end }}
        {{- if $values.review.caConfigMap }}
        - {name: forge-ca, mountPath: /etc/keelwatch/forge-ca, readOnly: true}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {sizeLimit: 2Gi}}
    - {name: config, configMap: {name: {{ include "keelwatch.name" .root }}-config}}
    {{- with $values.results.secret }}
    - {name: git, secret: {secretName: {{ quote . }}, defaultMode: 288}} # 0440
    {{- end }}
    {{- with $values.results.caConfigMap }}
    - {name: git-ca, configMap: {name: {{ quote . }}}}
    {{- end }}
    {{- with $values.review.caConfigMap }}
    - {name: forge-ca, configMap: {name: {{ quote . }}}}
    {{- end }}
{{- end -}}

{{/* The node's resolver, unless the job needs a host that may be a Service. Receivers of alerts are found through the API. */}}
{{- define "keelwatch.pod.dnsPolicy" -}}
{{- $values := .root.Values -}}
{{- $needed := list $values.results.url $values.proxy.url (ternary "" "unknown-proxy" (empty $values.proxy.secret)) -}}
{{- if eq .job "review" }}{{ $needed = append $needed (dig "apiUrl" "" $values.review.forge) }}{{ end -}}
{{- if eq .job "clock" }}{{ $needed = append $needed (dig "ntp" "" $values.clock.config) }}{{ end -}}
{{- if eq .job "certs" }}{{ $needed = concat $needed ($values.certs.config.endpoints | default list) }}{{ end -}}
{{- $policy := "Default" -}}
{{- range compact $needed -}}
{{- $host := regexReplaceAll "^([a-z]+://)?([^@/]*@)?([^:/]*).*$" (lower .) "${3}" -}}
{{- /* SERVICE.NAMESPACE looks like a domain, so two labels count as one only with a usual ending. */ -}}
{{- $isOutside := regexMatch "^\\[|^[0-9.]+$|\\.(com|org|net|io|edu|gov|de|uk|fr|ch|nl|eu)\\.?$|\\..+\\." $host -}}
{{- if or (not $isOutside) (regexMatch "\\.svc(\\.|$)|\\.cluster\\.local\\.?$" $host) }}{{ $policy = "ClusterFirst" }}{{ end -}}
{{- end -}}
{{- $policy -}}
{{- end -}}

{{/* The settings that hold only in a pod. */}}
{{- define "keelwatch.pod.env" -}}
{{- $results := .Values.results -}}
- {name: KEELWATCH_OUTPUT, value: json}
- {name: KEELWATCH_LOG_FORMAT, value: {{ .Values.logFormat }}}
{{- if $results.githubAppId }}
{{- $_ := required "results.githubAppId needs results.secret, with the key `private-key`" $results.secret }}
- {name: KEELWATCH_GITHUB_APP_ID, value: {{ $results.githubAppId | toJson | trimAll "\"" | quote }}}
- {name: KEELWATCH_GITHUB_APP_KEY_FILE, value: /etc/keelwatch/git/private-key}
{{- else if and $results.secret (regexMatch "^https?://" $results.url) }}
- {name: KEELWATCH_GIT_TOKEN_FILE, value: /etc/keelwatch/git/token}
{{- else if $results.secret }}
- {name: KEELWATCH_GIT_SSH_KEY, value: /etc/keelwatch/git/ssh-privatekey}
- {name: KEELWATCH_GIT_KNOWN_HOSTS, value: /etc/keelwatch/git/known_hosts}
{{- end }}
{{- if $results.caConfigMap }}
- {name: KEELWATCH_GIT_CA_FILE, value: /etc/keelwatch/git-ca/ca.crt}
{{- end }}
{{- if .Values.review.caConfigMap }}
- {name: KEELWATCH_FORGE_CA_FILE, value: /etc/keelwatch/forge-ca/ca.crt}
{{- end }}
{{- if .Values.network.nwpdConfig }}
- {name: KEELWATCH_NWPD_CONFIG, value: /etc/keelwatch/config/nwpd.yaml}
{{- end }}
{{- with .Values.proxy }}
{{- if or .url .secret }}
{{- $source := .secret | empty | ternary (dict "value" .url) (dict "valueFrom" (dict "secretKeyRef" (dict "name" .secret "key" "url"))) }}
{{- range $name := list "https_proxy" "http_proxy" }}
- {{ merge (dict "name" $name) $source | toJson }}
{{- end }}
- {name: no_proxy, value: {{ join "," .noProxy | quote }}}
{{- end }}
{{- end }}
{{- end -}}
