# Set the masked variable KEELWATCH_FORGE_TOKEN to a token with the `api` scope.
# For advice on the live cluster, set the file variable KEELWATCH_KUBECONFIG to a read-only kubeconfig.
@job@:
  stage: test
  image: @ci_image@
  timeout: 30m
  interruptible: true
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0"
    KEELWATCH_CLUSTER: @cluster@
  script:
    - git config --global --add safe.directory "$PWD"
    - keelwatch check
