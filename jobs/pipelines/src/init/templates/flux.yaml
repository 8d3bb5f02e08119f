---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: @name@
  namespace: @source_namespace@
spec:
  interval: 10m
  releaseName: @name@
  targetNamespace: @namespace@
  storageNamespace: @namespace@
  chart:
    spec:
      chart: @chart@
      reconcileStrategy: Revision
      sourceRef: {kind: GitRepository, name: @source@}
      valuesFiles: [@chart_values@, @values@]
  values: {part: @part@}
  # A rotation's Job can run for hours. If Flux waited for it, the release would fail.
  install: {createNamespace: true, disableWaitForJobs: true}
  upgrade: {disableWaitForJobs: true}
