# For a pull request's trigger. Its service account may read the cluster and one secret. docs/fork.md sets it up.
# The first step may fail, so that the verdict does not depend on the cluster.
steps:
  - {id: connect, name: $_BUILDER, script: ci/pipeline/pull-request connect, allowFailure: true, timeout: 300s}
  - {id: comment, name: $_BUILDER, script: ci/pipeline/pull-request comment, secretEnv: [KEELWATCH_FORGE_TOKEN]}

substitutions:
  _BUILDER: "" # The image of ci/builder.Dockerfile.
  _CLUSTER: "" # As `keelwatch.cluster` in the values.
  _ENVIRONMENT: self-managed
  _GKE_CLUSTER: ""
  _GKE_LOCATION: ""
  _KUBECONFIG_SECRET: "" # For any other cluster: the name of a secret that holds a read-only kubeconfig.

availableSecrets:
  secretManager:
    - {versionName: projects/$PROJECT_ID/secrets/keelwatch-forge-token/versions/latest, env: KEELWATCH_FORGE_TOKEN}

options:
  logging: CLOUD_LOGGING_ONLY
  env:
    - CLUSTER=$_CLUSTER
    - ENVIRONMENT=$_ENVIRONMENT
    - GKE_CLUSTER=$_GKE_CLUSTER
    - GKE_LOCATION=$_GKE_LOCATION
    - KUBECONFIG_SECRET=$_KUBECONFIG_SECRET
    - BASE_BRANCH=$_BASE_BRANCH
    - REPO_FULL_NAME=$REPO_FULL_NAME
    - _HEAD_REPO_URL=$_HEAD_REPO_URL
    - _PR_NUMBER=$_PR_NUMBER
    - COMMIT_SHA=$COMMIT_SHA

timeout: 3600s
