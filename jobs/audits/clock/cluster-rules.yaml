- {apiGroups: [""], resources: [nodes], verbs: [list]}
# Its UID keeps two clusters out of one results folder.
- {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
# Linkerd's allowance. Its namespace may not exist yet, so this cannot be a Role there.
- {apiGroups: [""], resources: [configmaps], resourceNames: [linkerd-config], verbs: [get]}
