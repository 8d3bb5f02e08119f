# Sourced by the watch's benchmarks: a watch in the background, and a webhook that notes when each message comes.
# shellcheck shell=bash
WEBHOOK_PORT=18090

# start_watch NAMESPACE FLAG...: returns once the watch has warmed up.
start_watch() {
  : >"$SCRATCH/messages"
  ip -n "$1" link set lo up
  ip netns exec "$1" python3 ci/webhook.py "$WEBHOOK_PORT" "$SCRATCH/messages" &
  webhook=$!
  ip netns exec "$1" "$KEELWATCH" watch --results "$SCRATCH/watched" --notify-url "http://127.0.0.1:$WEBHOOK_PORT" \
    --duration 3h --fail-on never -o json "${@:2}" >"$SCRATCH/watch.json" 2>"$SCRATCH/watch.log" &
  watch=$!
  wait_for_line "$SCRATCH/watch.log" Watching 150
}

stop_watch() {
  kill -INT "$watch" && wait "$watch"
  kill "$webhook"
  watch=''
}

kill_watch() { [[ -z ${watch:-} ]] || kill "$watch" "$webhook" || true; }
watched() { jq -r ".[0] | $1" "$SCRATCH/watch.json"; }
wait_for_line() { timeout "$3" bash -c "until grep -q \"\$1\" \"\$0\"; do sleep 0.1; done" "$1" "$2"; }

# outage NAME SUBJECT SECONDS PLANT CLEAR: the last two are commands. report_outages has the figures.
outage() {
  local start end
  $4 >&2
  start=$EPOCHREALTIME
  sleep "$3"
  end=$EPOCHREALTIME
  $5 >&2
  echo "$2 $start $end $1" >>"$SCRATCH/outages"
  sleep 20
}

report_outages() {
  local name subject start end
  while read -r subject start end name; do
    figure "$name: from the fault to a message that names $subject" "$(jq -s --arg subject "\`$subject\`" \
      "map(select(.at > $start and (.text | contains(\$subject))) | .at - $start) | (min // 999) * 10 | round / 10" "$SCRATCH/messages")" s 15
    figure "$name: error of its start or end" "$(watched "[.data.incidents[]? | select(.subject == \"$subject\" and .ended)
      | [(.started | fromdate) - $start, (.ended | fromdate) - $end] | map(fabs) | max] | (min // 999) * 10 | round / 10")" s 5
  done <"$SCRATCH/outages"
  figure "incidents beyond those that were planted" "$(($(watched '.data.incidents | length') - $(wc -l <"$SCRATCH/outages")))" '' 0
  watched '.data.incidents[]? | "\(.started) \(.ended) \(.code) \(.subject)"' >&2
  rm "$SCRATCH/outages"
}

# Reads the status files of processes.
most_private_mb() { awk '$1 == "RssAnon:" && $2 > most { most = $2 } END { printf "%.1f", most * 1.024 / 1000 }'; }
resident_mb() { for pid; do cat "/proc/$pid/status"; done | most_private_mb; }
