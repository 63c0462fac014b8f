# The part of launch.sh for a job that may be found to have stalled.

# With PYTHONFAULTHANDLER set, SIGABRT makes Python print every thread's stack. It is sent only to this script's
# descendants that catch it, and only where no core file of a large model would be written.
tg_stacks() {
  local file stat pid parents=() up program key caught
  for file in /proc/[0-9]*/stat; do
    IFS= read -r stat <"$file" || continue
    pid=${stat%% *} stat=${stat##*) ? }
    parents[pid]=${stat%% *}
  done
  for pid in "${!parents[@]}"; do
    up=${parents[pid]}
    while [[ $up -gt 1 && $up -ne $$ ]]; do up=${parents[up]:-0}; done
    [[ $up -eq $$ ]] || continue
    IFS= read -r -d '' program <"/proc/$pid/cmdline" && [[ ${program##*/} == python* ]] || continue
    while read -r key caught; do [[ $key != SigCgt: ]] || break; done <"/proc/$pid/status"
    [[ $caught ]] && ((16#${caught: -2} & 32)) || continue
    [[ $(ulimit -c) == 0 ]] || prlimit --core=0 --pid "$pid" || continue
    kill -ABRT "$pid"
  done
}
