---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: @name@
  namespace: argocd
spec:
  project: default
  source:
    repoURL: @repo_url@
    targetRevision: @branch@
    path: @chart@
    helm:
      releaseName: @name@
      valueFiles: [../values.yaml]
      parameters: [{name: part, value: @part@}]
  destination:
    server: https://kubernetes.default.svc
    namespace: @namespace@
  syncPolicy:
    automated: {prune: true, selfHeal: true, allowEmpty: true}
    syncOptions: [CreateNamespace=true, RespectIgnoreDifferences=true]
  ignoreDifferences:
    # A Job's pods cannot be changed, and a rotation keeps the image that it began with.
    - {group: batch, kind: Job, jsonPointers: [/spec/template]}
