# Pods get neither the host's network nor its files.
platform:
  hostAccess: false
  ownsRootCa: false
  allowsNetAdmin: false
mesh:
  linkerd: {installGatewayAPI: false} # GKE owns those CRDs, so Helm would refuse them.
keelwatch:
  network:
    config: {hostNetwork: false}
