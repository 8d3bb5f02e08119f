# Your cluster: the one file to fill in. It is laid over the environment that you choose with `helmfile -e`.

# manifests/keelwatch/values.yaml explains these values and has the rest.
keelwatch:
  cluster: ""               # prod
  image:
    repository: ""          # registry.example.com/platform/keelwatch
  results:
    url: ""                 # https://git.example.com/platform/keelwatch-results.git
    secret: keelwatch-git
  review:
    enabled: true
    forge: {}               # {kind: gitea}, unless results.url is on github.com or gitlab.com
  readers: []               # [{kind: User, name: keelwatch-pr@PROJECT.iam.gserviceaccount.com}]

# cert-manager and Linkerd. manifests/helmfile/defaults.yaml has the versions and the ports.
mesh:
  enabled: false

# docs/rotation.md explains these. Leave `id` empty until you mean to rotate.
rotation:
  id: ""
  kind: root-ca
  until: ""
  action: run
  attempt: 1

# Renews the cluster's certificates when they are due. docs/renewal.md explains it.
renewal:
  enabled: false
