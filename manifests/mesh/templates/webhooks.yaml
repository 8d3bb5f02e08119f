{{- /* The CA keeps its key, so a webhook's certificate can be renewed before or after its caBundle. */}}
{{- if eq .Values.step "issuer" }}
{{- $namespace := .Values.linkerdNamespace }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: linkerd-webhook-root, namespace: {{ $namespace }}}
spec: {selfSigned: {}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: linkerd-webhook-ca, namespace: {{ $namespace }}}
spec:
  secretName: linkerd-webhook-ca
  issuerRef: {kind: Issuer, name: linkerd-webhook-root}
  commonName: webhook.linkerd.cluster.local
  isCA: true
  duration: 87600h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: linkerd-webhook-ca, namespace: {{ $namespace }}}
spec: {ca: {secretName: linkerd-webhook-ca}}
{{- range $name, $isWanted := .Values.webhooks }}
{{- if $isWanted }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: linkerd-{{ $name }}, namespace: {{ $namespace }}}
spec:
  secretName: linkerd-{{ $name }}-k8s-tls
  issuerRef: {kind: Issuer, name: linkerd-webhook-ca}
  commonName: linkerd-{{ $name }}.{{ $namespace }}.svc
  dnsNames: [linkerd-{{ $name }}.{{ $namespace }}.svc]
  duration: 8760h
  # The policy controller reads only PKCS#8.
  privateKey: {algorithm: ECDSA, encoding: PKCS8, rotationPolicy: Always}
  usages: [server auth]
{{- end }}
{{- end }}
{{- end }}
