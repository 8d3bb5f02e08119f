# What both pipelines share. Each step keeps its log and its output in $WORK, where later steps find them.
# shellcheck shell=bash disable=SC2153
cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit 2

ENVIRONMENT=${ENVIRONMENT:-self-managed}
WORK=$PWD/target/pipeline
# shellcheck disable=SC2034
AUDITS=$PWD/manifests/keelwatch/audits.json
export PATH=$WORK/bin:$PATH NO_COLOR=1
[[ -z ${GKE_CLUSTER:-}${KUBECONFIG_SECRET:-} ]] || export KUBECONFIG=$WORK/kubeconfig

finished() { [[ -e $WORK/$1.ok ]]; }
failed() { ! finished "$1" && [[ ! -e $WORK/$1.skipped ]]; }

# Ends a step whose input is missing. That is another step's fault.
needs() {
  local other
  for other; do
    finished "$other" || { touch "$WORK/$STEP.skipped" && echo "Skipped: the step $other did not finish." && exit 1; }
  done
}

# pipeline STEP: runs that step. With none, it runs all of $STEPS, and the last has the word.
pipeline() {
  local step status=0
  if (($# == 0)); then
    for step in "${STEPS[@]}"; do
      printf '\n==> %s\n' "$step"
      "ci/pipeline/${0##*/}" "$step" && status=0 || status=$?
    done
    return "$status"
  fi
  [[ " ${STEPS[*]} " == *" $1 "* ]] || { echo "The steps are: ${STEPS[*]}" >&2 && return 2; }
  STEP=$1
  [[ $STEP != "${STEPS[0]}" ]] || rm -rf "$WORK"
  mkdir -p "$WORK" && rm -f "$WORK/$STEP".{ok,skipped}
  "step_$STEP" 2>&1 | tee "$WORK/$STEP.log"
  touch "$WORK/$STEP.ok"
}

# With neither variable, the kubeconfig is the current one.
connect() {
  if [[ -n ${GKE_CLUSTER:-} ]]; then
    gcloud container clusters get-credentials "$GKE_CLUSTER" --location "${GKE_LOCATION:?set GKE_LOCATION}" --dns-endpoint
  elif [[ -n ${KUBECONFIG_SECRET:-} ]]; then
    (umask 077 && gcloud secrets versions access latest --secret "$KUBECONFIG_SECRET" >"$KUBECONFIG")
  fi
  # With no context, kubectl would try localhost.
  kubectl config current-context
}

ask() { kubectl --request-timeout=60s "$@"; }

# render NAME FLAG...: the releases of the current folder, as $WORK/NAME/NAMESPACE/RELEASE/ and as $WORK/NAME.yaml.
render() {
  local folder
  helmfile -e "$ENVIRONMENT" --quiet --state-values-set forPipeline=true "${@:2}" template --output-dir "$WORK/$1" \
    --output-dir-template '{{ .OutputDir }}/{{ or .Release.Namespace "default" }}/{{ .Release.Name }}' >/dev/null
  for folder in "$WORK/$1"/*; do
    printf -- '---\n# Namespace: %s\n' "${folder##*/}"
    find "$folder" -type f -print0 | sort -z | xargs -0 awk 1
  done >"$WORK/$1.yaml"
}

# The config that the CronJobs get, which is JSON.
rendered_config() {
  kubectl patch --local --type merge --patch '{}' -o 'jsonpath={.data.config\.yaml}' \
    -f "$WORK/$1/keelwatch/keelwatch/keelwatch/templates/config.yaml"
}
