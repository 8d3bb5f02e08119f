- {apiGroups: [""], resources: [nodes], verbs: [list]}
- {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
# Where the API server and DNS are, and which nodes serve them.
- {apiGroups: [""], resources: [services], resourceNames: [kubernetes], verbs: [get]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info], verbs: [get]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
