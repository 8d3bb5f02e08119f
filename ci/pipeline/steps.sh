# What both pipelines share. Each step keeps its log and its output in $WORK, where later steps find them.
# shellcheck shell=bash disable=SC2153
cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit 2

ENVIRONMENT=${ENVIRONMENT:-self-managed}
WORK=$PWD/target/pipeline
export PATH=$WORK/bin:$PATH NO_COLOR=1
[[ -z ${GKE_CLUSTER:-}${KUBECONFIG_SECRET:-} ]] || export KUBECONFIG=$WORK/kubeconfig

finished() { [[ -e $WORK/$1.ok ]]; }

# Ends a step whose input is missing. That is another step's fault.
needs() {
  local other
  for other; do
    finished "$other" || { echo "Skipped: the step $other did not finish." && exit 1; }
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
  [[ " ${IDLE_STEPS:-} " != *" $1 "* ]] || { echo "The step ${STEPS[-1]} does this." && return; }
  [[ " ${STEPS[*]} " == *" $1 "* ]] || { echo "The steps are: ${STEPS[*]} ${IDLE_STEPS:-}" >&2 && return 2; }
  STEP=$1
  [[ $STEP != "${STEPS[0]}" ]] || rm -rf "$WORK"
  mkdir -p "$WORK" && rm -f "$WORK/$STEP.ok"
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
