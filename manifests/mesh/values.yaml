step: "" # clock-check, trust-anchor or issuer.

# The Jobs run beside keelwatch's own, where its image can be pulled.
jobNamespace: keelwatch
image: {repository: "", tag: "", pullPolicy: IfNotPresent}
imagePullSecrets: []
nodeSelector: {kubernetes.io/os: linux}
tolerations: []
fixedUser: true

linkerdNamespace: linkerd
clockArgs: [] # More flags of `keelwatch audit clock`.
issuer: {duration: 48h, renewBefore: 25h}
webhooks: {proxy-injector: true, sp-validator: true, policy-validator: true} # Those that get a Certificate.
