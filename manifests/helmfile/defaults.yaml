# Under every environment. To change one of these, set it in manifests/environments/default.yaml.

# What the platform lets keelwatch do.
platform:
  hostAccess: true
  ownsRootCa: true
  allowsNetAdmin: true

# docs/rotation.md explains these.
rotation:
  id: ""
  kind: root-ca
  until: ""
  action: run
  attempt: 1

# docs/renewal.md explains these.
renewal:
  enabled: false

# docs/mesh.md explains these.
mesh:
  enabled: false
  clockArgs: []
  # Each list replaces Linkerd's own, so its defaults are repeated here.
  skipInboundPorts: [4567, 4568]
  skipOutboundPorts: [4567, 4568]
  opaquePorts: [25, 587, 3306, 4444, 5432, 6379, 9300, 11211]
  issuer: {duration: 48h, renewBefore: 25h}
  certManager:
    repository: https://charts.jetstack.io
    version: v1.21.1
    values: {}
  linkerd:
    repository: https://helm.linkerd.io/edge
    version: 2026.8.3
    installGatewayAPI: true # Set it to false where the cluster has those CRDs already.
    values: {}
