- {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
- {apiGroups: [""], resources: [namespaces, pods, services], verbs: [list]}
- {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets], verbs: [list]}
- {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [list]}
- {apiGroups: [argoproj.io], resources: [workflows, workflowtemplates, cronworkflows], verbs: [list]}
- {apiGroups: [cert-manager.io], resources: [certificates, issuers, clusterissuers], verbs: [list]}
- {apiGroups: [policy.linkerd.io], resources: [servers], verbs: [list]}
# Linkerd's namespace may not exist yet, so this cannot be a Role there.
- {apiGroups: [""], resources: [configmaps], resourceNames: [linkerd-config, linkerd-identity-trust-roots], verbs: [get]}
