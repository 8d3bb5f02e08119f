name: keelwatch
on: pull_request

permissions: {contents: read, pull-requests: write, statuses: write}

concurrency:
  group: ${{ github.workflow_ref }}-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    container:
      image: @ci_image@ # A private registry also needs `credentials`.
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0, persist-credentials: false}
      - name: Judge the manifests, and comment
        env:
          KEELWATCH_CLUSTER: @cluster@
          KEELWATCH_FORGE_TOKEN: ${{ github.token }}
          READ_ONLY_KUBECONFIG: ${{ secrets.KEELWATCH_KUBECONFIG }} # Optional, for advice on the live cluster.
        run: |
          git config --global --add safe.directory "$PWD"
          if [ -n "$READ_ONLY_KUBECONFIG" ]; then
            export KUBECONFIG="$RUNNER_TEMP/kubeconfig"
            printenv READ_ONLY_KUBECONFIG >"$KUBECONFIG"
          fi
          keelwatch check
