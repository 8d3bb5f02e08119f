# Sourced by benchmarks: 100 agents in network namespaces on one bridge, which go when the script ends.
# shellcheck shell=bash
HOSTS=100
NS=kw-bench
KEELWATCH_AGENT_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
export KEELWATCH_AGENT_TOKEN
agents=()

clean_up() {
  ((${#agents[@]} == 0)) || kill "${agents[@]}"
  wait
  for name in switch $(seq "$HOSTS"); do ip netns del "$NS-$name" 2>/dev/null || true; done
}
trap clean_up EXIT

start_hosts() {
  local host
  ip netns add "$NS-switch"
  ip -n "$NS-switch" -batch - <<<$'link add br0 type bridge\naddr add 10.78.0.254/24 dev br0\nlink set br0 up'
  for host in $(seq "$HOSTS"); do
    ip netns add "$NS-$host"
    ip -n "$NS-switch" -batch - <<<"link add h$host type veth peer name eth0 netns $NS-$host"$'\n'"link set h$host master br0 up"
    ip -n "$NS-$host" -batch - <<<"addr add 10.78.0.$host/24 dev eth0"$'\nlink set eth0 up\nlink set lo up'
    ip netns exec "$NS-$host" "$KEELWATCH" agent --name "node-$host" --lifetime 3h --log-level warn &
    agents+=($!)
    echo "node-$host 10.78.0.$host" >>"$SCRATCH/peers"
  done
  sleep 3
}

black_hole() { ip netns exec "$NS-$1" nft 'add table inet hole; add chain inet hole in { type filter hook input priority 0; policy drop; }'; }
peak_mb() { for pid; do grep VmHWM "/proc/$pid/status"; done | awk '$2 > most { most = $2 } END { printf "%.1f", most * 1.024 / 1000 }'; }
