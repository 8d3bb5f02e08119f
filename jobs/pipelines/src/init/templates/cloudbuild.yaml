# For a pull request's trigger. Its service account must be able to read the secret below.
steps:
  # For advice on the live cluster, set _GKE_CLUSTER and _GKE_LOCATION, and add the account to the chart's `readers`.
  - id: connect
    name: gcr.io/cloud-builders/kubectl
    allowFailure: true
    timeout: 300s
    script: |
      #!/bin/sh -e
      [ -n "$GKE_CLUSTER" ] || exit 0
      gcloud container clusters get-credentials "$GKE_CLUSTER" --location "$GKE_LOCATION" --dns-endpoint
      kubectl config set-credentials build --token "$(gcloud auth print-access-token)"
      kubectl config set-context --current --user build
  - id: check
    name: @ci_image@
    secretEnv: [KEELWATCH_FORGE_TOKEN]
    script: keelwatch check

substitutions:
  _GKE_CLUSTER: ""
  _GKE_LOCATION: ""

availableSecrets:
  secretManager:
    - {versionName: projects/$PROJECT_ID/secrets/keelwatch-forge-token/versions/latest, env: KEELWATCH_FORGE_TOKEN}

options:
  logging: CLOUD_LOGGING_ONLY
  env:
    - @cluster_variable@
    - KUBECONFIG=/builder/home/kubeconfig
    - GKE_CLUSTER=$_GKE_CLUSTER
    - GKE_LOCATION=$_GKE_LOCATION
    - REPO_FULL_NAME=$REPO_FULL_NAME
    - COMMIT_SHA=$COMMIT_SHA
    - _PR_NUMBER=$_PR_NUMBER
    - _BASE_BRANCH=$_BASE_BRANCH
    - _HEAD_REPO_URL=$_HEAD_REPO_URL

timeout: 1800s
