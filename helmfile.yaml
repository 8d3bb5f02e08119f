# Fill in manifests/environments/default.yaml, then run `helmfile -e ENVIRONMENT sync`. docs/fork.md has the rest.
environments:
  self-managed: &self-managed
    values: [manifests/helmfile/defaults.yaml, manifests/environments/default.yaml]
  default: *self-managed
  gke-standard:
    values: [manifests/helmfile/defaults.yaml, manifests/environments/gke-standard.yaml, manifests/environments/default.yaml]
  gke-autopilot:
    values: [manifests/helmfile/defaults.yaml, manifests/environments/gke-autopilot.yaml, manifests/environments/default.yaml]
  lab:
    values: [manifests/helmfile/defaults.yaml, manifests/environments/lab.yaml]
---
bases:
  - manifests/helmfile/repositories.yaml.gotmpl
---
releases:
  - name: keelwatch
    namespace: keelwatch
    chart: ./manifests/keelwatch
    values: [manifests/helmfile/keelwatch.yaml.gotmpl]

  # Off until `rotation.id` or `renewal.enabled` is set. Its record and keys are not the release's, so to uninstall it deletes no key.
  - name: keelwatch-rotation
    namespace: keelwatch
    chart: ./manifests/keelwatch
    needs: [keelwatch/keelwatch]
    installedTemplate: '{{ or .Values.rotation.id .Values.renewal.enabled | empty | not }}'
    values: [manifests/helmfile/rotation.yaml.gotmpl]

  # The mesh stack. `condition` passes a release over, where `installed: false` would uninstall one of the same name.
  - name: mesh-clock-check
    namespace: keelwatch
    chart: ./manifests/mesh
    condition: mesh.enabled
    needs: [keelwatch/keelwatch]
    values: [manifests/helmfile/mesh.yaml.gotmpl, step: clock-check]

  - name: cert-manager
    namespace: cert-manager
    chart: jetstack/cert-manager
    version: '{{ .Values.mesh.certManager.version }}'
    condition: mesh.enabled
    needs: [keelwatch/mesh-clock-check]
    wait: true
    values: [manifests/helmfile/cert-manager.yaml.gotmpl]

  - name: mesh-trust-anchor
    namespace: linkerd
    chart: ./manifests/mesh
    condition: mesh.enabled
    needs: [cert-manager/cert-manager]
    values: [manifests/helmfile/mesh.yaml.gotmpl, step: trust-anchor]

  - name: mesh-issuer
    namespace: linkerd
    chart: ./manifests/mesh
    condition: mesh.enabled
    needs: [linkerd/mesh-trust-anchor]
    disableValidationOnInstall: true
    values: [manifests/helmfile/mesh.yaml.gotmpl, step: issuer]

  - name: linkerd-crds
    namespace: linkerd
    chart: linkerd-edge/linkerd-crds
    version: '{{ .Values.mesh.linkerd.version }}'
    condition: mesh.enabled
    needs: [linkerd/mesh-issuer]
    values: [manifests/helmfile/linkerd-crds.yaml.gotmpl]

  - name: linkerd-control-plane
    namespace: linkerd
    chart: linkerd-edge/linkerd-control-plane
    version: '{{ .Values.mesh.linkerd.version }}'
    condition: mesh.enabled
    needs: [linkerd/linkerd-crds]
    wait: true
    disableValidationOnInstall: true
    values: [manifests/helmfile/linkerd.yaml.gotmpl]

  # Add your own releases here, and every pull request is checked for what it does to them.
  # Give each meshed one `needs: [linkerd/linkerd-control-plane]`, or its first pods may start with no proxy.
