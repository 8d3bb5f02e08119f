# Sourced by the scripts in ci/. It moves to the root of the source tree.
# shellcheck shell=bash
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 2

export LAB_TOOLS=${LAB_TOOLS:-/var/tmp/kubelab-tools}
export PATH=$PATH:$LAB_TOOLS/bin
unset KUBECONFIG # nothing here may reach a cluster but the lab
TARGET=$(realpath -m "${CARGO_TARGET_DIR:-target}")
# shellcheck disable=SC2034
RELEASE=$TARGET/release/keelwatch

# The lab's tests run on this kind of cluster, unless LAB_WITH names another.
HARD_LAB="systemd dual-stack vxlan old-ca"

build_release() { cargo build --locked --release -p keelwatch; }

# pack_program DIR VERSION: writes an archive of the release build and the manual, and prints its name without the ending.
pack_program() (
  name=keelwatch-$2-$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m)
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  set -e
  mkdir -p "$work/$name/completions"
  cp -r "$RELEASE" LICENSE README.md docs "$work/$name/"
  ln -s keelwatch "$work/$name/kubectl-keelwatch"
  for shell in bash fish zsh; do "$RELEASE" completions "$shell" >"$work/$name/completions/keelwatch.$shell"; done
  tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner -C "$work" -cf - "$name" | gzip -n >"$1/$name.tar.gz"
  echo "$name"
)

# Builds 0.1.0 as $RELEASED_KEELWATCH, which is kept for the next run.
build_released() {
  export RELEASED_KEELWATCH=$TARGET/released/bin/keelwatch
  [[ -x $RELEASED_KEELWATCH ]] ||
    cargo install --locked --target-dir "$TARGET" --root "$TARGET/released" --git "file://$PWD" --rev 2becb70 keelwatch
}

step() { printf '\n==> %s\n' "$*"; }
has() { command -v "$1" >/dev/null; }

# Prints why this machine cannot run the lab, or nothing if it can.
lab_obstacle() {
  if [[ $(uname) != Linux ]] || ! has dpkg; then
    echo "it needs Debian"
  elif ((EUID != 0)); then
    echo "it needs root"
  elif [[ ! -d /sys/fs/cgroup/memory ]]; then
    echo "it needs cgroup v1"
  elif ! has kubeadm; then
    echo "it needs micromamba, to install Kubernetes"
  elif ! unshare --net --mount true 2>/dev/null; then
    echo "it needs to make namespaces"
  fi
}

# start_lab BINARY [CONTROL_PLANES]: a fresh lab that has the image, and goes down when the script ends.
start_lab() {
  if lab_is_running; then
    echo "a lab is already up: run 'ci/lab down' first" >&2
    exit 2
  fi
  ci/lab down # whatever a killed run left
  trap 'ci/lab down' EXIT
  ci/lab up 2 "${2:-1}"
  ci/image --binary "$1" --tag lab.invalid/keelwatch:dev --out "$TARGET/${LAB_NAME:-lab}-image.tar"
  ci/lab load "$TARGET/${LAB_NAME:-lab}-image.tar"
}

# The lab's tests run the debug build, so the image must have the same one.
start_lab_for_tests() {
  cargo test --locked --workspace --no-run
  LAB_WITH=${LAB_WITH-$HARD_LAB} start_lab "$TARGET/debug/keelwatch" "$1"
}

lab_tests() { ci/lab run cargo test --frozen --workspace --test cli -- --ignored --test-threads=1 "$@"; }

lab_is_running() { ci/lab run kubectl --request-timeout=5s get --raw /readyz &>/dev/null; }

kilobytes() { echo $(($(stat -c %s "$1") / 1000)); }

# figure WHAT VALUE UNIT [MOST]: one line of a benchmark, judged if it has a target.
figure() {
  local verdict=''
  [[ -z ${4:-} ]] || verdict="target $4 $3: $(jq -rn "if $2 <= $4 then \"met\" else \"MISSED\" end")"
  printf '%-62s %9s %-3s %s\n' "$1" "$2" "$3" "$verdict"
}

# Runs a command, and leaves its cost in $SCRATCH/cost for `cost` to read.
# shellcheck disable=SC2034
TIMED=(/usr/bin/time -q -o "${SCRATCH:-.}/cost" -f '{"seconds": %e, "user": %U, "system": %S, "kb": %M}')
cost() { jq "{seconds, cpu: ((.user + .system) * 100 | round / 100), mb: (.kb * 1.024 / 100 | round / 10)} | .$1" "$SCRATCH/cost"; }
