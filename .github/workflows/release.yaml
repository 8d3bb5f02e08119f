# Publishes a release when a tag such as v0.2.0 is pushed. Everything goes to the account that hosts this repo.
name: release
on:
  push:
    tags: ["v*"]

permissions: {contents: read}

env:
  # Set the variable RELEASE_REGISTRY and the secrets REGISTRY_USER and REGISTRY_PASSWORD to use another registry.
  REGISTRY: ${{ vars.RELEASE_REGISTRY || format('ghcr.io/{0}', github.repository_owner) }}
  REGISTRY_USER: ${{ secrets.REGISTRY_USER || github.actor }}

jobs:
  platform:
    strategy:
      matrix:
        # The oldest runners give the programs that run on the most systems.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions: {contents: read, packages: write}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Build, and push this platform's images
        env:
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          grep -qx "appVersion: ${GITHUB_REF_NAME#v}" manifests/keelwatch/Chart.yaml
          rustup toolchain install 1.95 --profile minimal && rustup default 1.95
          printenv REGISTRY_PASSWORD | docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin
          ci/publish platform "${REGISTRY,,}" dist
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.runner }}", path: dist}

  publish:
    needs: platform
    runs-on: ubuntu-22.04
    timeout-minutes: 30
    permissions: {contents: write, packages: write}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - name: Join the images, push the chart, and make the release
        env:
          GH_TOKEN: ${{ github.token }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          printenv REGISTRY_PASSWORD | docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin
          ci/publish all "${REGISTRY,,}" dist "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
