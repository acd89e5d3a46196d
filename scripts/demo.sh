#!/usr/bin/env bash
# Trains one job twice on a real coordinator and three workers, and kills a worker in the second run.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
PATH=$root/build/bin:$PATH
steps=200

work=$(mktemp -d)
started=()
# shellcheck disable=SC2329  # Called by the trap.
clean_up() {
  kill -KILL "${started[@]}" 2>/dev/null || true
  wait 2>/dev/null
  rm -rf "$work"
}
trap clean_up EXIT
export MUSTER_CACHE_DIR=$work/cache MUSTER_TOKEN_FILE=$work/coordinator/admin.token

say() { printf '\n==> %s\n' "$*"; }
die() {
  printf 'demo: %s\n' "$*" >&2
  exit 1
}
# The first value of a key in a job's status.
field() { muster status "$1" --json | sed -n "s/^ *\"$2\": \"\{0,1\}\([^\",]*\).*/\1/p" | sed -n 1p; }

if (($# > 0)); then
  [[ -f $1 ]] || die "$1 is not a file; name a UTF-8 text, or nothing to train on Muster's own docs and sources"
  cp -- "$1" "$work/text.txt"
else
  find "$root"/{README.md,docs,proto,coordinator,worker,client} -type f \
    \( -name '*.md' -o -name '*.proto' -o -name '*.h' -o -name '*.cc' \) -print0 | sort -z | xargs -0 cat >"$work/text.txt"
fi
cat >"$work/job.yaml" <<END
model: {family: llama, layers: 2, hidden: 96, heads: 4, dropout: 0.02}
data: {train: [text.txt], tokenizer: bytes, seq_len: 64}
train: {steps: $steps, global_batch: 16, micro_batch: 4}
optimizer: {lr: 6e-3, min_lr: 6e-4, warmup_steps: 20}
parallel: {data: 2, pipeline: 2}
END

say "Starting a coordinator and three workers with two slots each"
muster-coordinator --state-dir "$work/coordinator" --listen 127.0.0.1:0 --http 127.0.0.1:0 >"$work/coordinator.log" 2>&1 &
started+=($!)
until [[ -s $work/coordinator/address ]]; do
  kill -0 "${started[0]}" 2>/dev/null || die "the coordinator did not start: $(<"$work/coordinator.log")"
  sleep 0.1
done
MUSTER_ADDR=$(<"$work/coordinator/address")
export MUSTER_ADDR
declare -A worker_pids
for name in ash birch cedar; do
  muster-worker --name "$name" --slots 2 --device cpu --state-dir "$work/$name" >"$work/$name.log" 2>&1 &
  started+=($!)
  worker_pids[$name]=$!
done
# So that the shell does not announce their deaths.
disown -a
muster nodes --wait 3 --timeout 300
echo "Dashboard: $(muster dashboard)"

say "First run, undisturbed: $(wc -c <"$work/text.txt") bytes of text, at data 2 x pipeline 2"
calm=$(muster submit "$work/job.yaml" --set name=undisturbed)
muster wait "$calm" >/dev/null

say "Second run, the same job: a worker will be killed halfway"
stormy=$(muster submit "$work/job.yaml" --set name=disturbed)
(
  muster wait "$stormy" --step $((steps / 2)) &>/dev/null
  victim=$(field "$stormy" node)
  printf '\n==> kill -9 on the worker %s, which holds rank 0\n' "$victim"
  kill -KILL "${worker_pids[$victim]}"
) &
started+=($!)
muster wait "$stormy" >/dev/null

say "What happened"
[[ -n $(field "$stormy" cause) ]] || die "the job ended before the worker was killed"
printf 'A node was lost. Its ranks moved to free slots and were filled from a %s in %.0f ms, with %s steps lost.\n' \
  "$(field "$stormy" restored_from)" "$(field "$stormy" recovery_ms)" "$(field "$stormy" steps_lost)"
for job in "$calm" "$stormy"; do
  printf '%-12s loss %.6f  weights %s\n' "$(field "$job" name)" "$(field "$job" loss)" "$(field "$job" weights_digest)"
done
[[ $(field "$calm" weights_digest) == "$(field "$stormy" weights_digest)" ]] || die "the weights differ"
echo "The weights are the same, bit for bit."

say "A sample from this tiny model"
muster generate disturbed --prompt "The " --max-tokens 60 --temperature 0.6
