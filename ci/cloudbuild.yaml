# For a push to the main branch. Its service account may deploy. docs/fork.md sets it up.
# A step skips itself when one that it needs has failed, so the report is still published. The last gives the verdict.
steps:
  - {id: connect, name: $_BUILDER, script: ci/pipeline/merge connect, allowFailure: true, timeout: 300s}
  - {id: render, name: $_BUILDER, script: ci/pipeline/merge render, allowFailure: true, timeout: 600s}
  - {id: image, name: $_BUILDER, script: ci/pipeline/merge image, allowFailure: true, timeout: 3000s, waitFor: [render]}
  - id: audit-before
    name: $_BUILDER
    script: ci/pipeline/merge audit-before
    secretEnv: [KEELWATCH_GIT_TOKEN]
    allowFailure: true
    timeout: 1200s
    waitFor: [connect, image]
  - {id: sync, name: $_BUILDER, script: ci/pipeline/merge sync, allowFailure: true, timeout: 1800s}
  - {id: audit-after, name: $_BUILDER, script: ci/pipeline/merge audit-after, secretEnv: [KEELWATCH_GIT_TOKEN], allowFailure: true, timeout: 1200s}
  - {id: publish, name: $_BUILDER, script: ci/pipeline/merge publish, secretEnv: [KEELWATCH_GIT_TOKEN], allowFailure: true, timeout: 600s}
  - {id: verdict, name: $_BUILDER, script: ci/pipeline/merge verdict}

substitutions:
  _BUILDER: "" # The image of ci/builder.Dockerfile.
  _ENVIRONMENT: self-managed
  _GKE_CLUSTER: ""
  _GKE_LOCATION: ""
  _KUBECONFIG_SECRET: "" # For any other cluster: the name of a secret that holds its kubeconfig.
  _BUCKET: "" # BUCKET or BUCKET/FOLDER, for the report.
  _OVERRIDE: "" # A reason to deploy whatever the first audit finds.

availableSecrets:
  secretManager:
    - {versionName: projects/$PROJECT_ID/secrets/keelwatch-git-token/versions/latest, env: KEELWATCH_GIT_TOKEN}

options:
  logging: CLOUD_LOGGING_ONLY
  env:
    - ENVIRONMENT=$_ENVIRONMENT
    - GKE_CLUSTER=$_GKE_CLUSTER
    - GKE_LOCATION=$_GKE_LOCATION
    - KUBECONFIG_SECRET=$_KUBECONFIG_SECRET
    - BUCKET=$_BUCKET
    - OVERRIDE=$_OVERRIDE

timeout: 9000s
