- {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
# A list that asks for one name is allowed by that name.
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [kube-root-ca.crt, cluster-info, extension-apiserver-authentication, keelwatch-rotation]
  verbs: [list]
- {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations], verbs: [list]}
- {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list]}
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list]}
