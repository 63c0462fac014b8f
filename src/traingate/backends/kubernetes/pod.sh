# What runs in each pod. It needs bash 4 and the tools of coreutils or busybox.
# manifests.py puts the settings (tg_*) above this text.
#
#   test           the container `test`: unpacks the working tree and runs the launch script, writing `log`
#   keep           the container `keeper`: outlives the test, even one that is killed, and hands over what it left
#   stream OFFSET  started in the keeper by `kubectl exec`: sends frames, and takes `stop`, `stacks` and `done`
#
# Frames are lines, some followed by SIZE bytes: `log OFFSET SIZE`, `idle`, `end CODE WHY STARTED ENDED`, and last
# `output SIZE whole|part|damaged`. If nobody takes them live, the keeper leaves them in its container's log.

slice=0
[[ $tg_slices -eq 1 ]] || slice=${TRAINGATE_JOB_NAME##*-}
node=$((slice * tg_hosts + JOB_COMPLETION_INDEX))
nodes=$((tg_slices * tg_hosts))

need_tools() {
  local tool
  for tool in base64 cat date find gzip head mkdir mkfifo mv rm sleep stat tail tar tee tr; do
    command -v $tool >/dev/null && continue
    echo "the image has no \`$tool\`, which traingate needs in a pod" >/dev/termination-log
    exit 127
  done
}

now() { local time=${EPOCHREALTIME:-$(date +%s)}; echo "${time/,/.}"; }

# ---- peers

host_of() { host=${tg_jobs[$1 / tg_hosts]}-$(($1 % tg_hosts)).$tg_id; }

# Opening a UDP socket looks the name up and sends nothing. This pod's own name comes first: it shows that DNS works.
await_peers() {
  local peer host
  for ((peer = -1; peer < nodes; peer++)); do
    host_of $((peer < 0 ? node : peer))
    until true 2>/dev/null >"/dev/udp/$host/9"; do
      [[ $peer -ge 0 || $SECONDS -lt 180 ]] || return 1
      sleep 0.5
    done
  done
}

# A failed pod tells the others, so that they end by themselves and keep their logs. Bash can't listen on a port.
listen_to_peers() {
  "$python" -I -S -c '
import contextlib, socket, sys
both = socket.has_dualstack_ipv6()
family = socket.AF_INET6 if both else socket.AF_INET
server = socket.create_server(("", int(sys.argv[1])), family=family, dualstack_ipv6=both)
while True:
    with contextlib.suppress(OSError), server.accept()[0] as peer:
        peer.settimeout(5)
        if peer.recv(99).strip() == sys.argv[2].encode():
            print("peer", flush=True)
' $((tg_port + node)) "$tg_id" 1<>control
}

# One that doesn't answer has most often ended, but in the job's first half minute it may not be listening yet.
tell_peers() {
  local peer host
  for ((peer = 0; peer < nodes; peer++)); do
    [[ $peer -ne $node ]] || continue
    host_of $peer
    until echo "$tg_id" >"/dev/tcp/$host/$((tg_port + peer))" || [[ $SECONDS -gt $1 ]]; do sleep 1; done &
  done
  wait
  : >told
}

# ---- test

launch() {
  local name value host
  [[ $nodes -eq 1 ]] || await_peers || { echo no-dns >why; exit 1; }
  mkdir -p tree output
  cat "$tg_in"/tree-* | tar -xzof - -C tree || { echo no-tree >why; exit 1; }
  for name in "${tg_secrets[@]}"; do
    IFS= read -r -d '' value <"$tg_in/secret-$name"
    export "$name=$value"
  done
  host=127.0.0.1
  [[ $nodes -eq 1 ]] || host_of 0
  export TRAINGATE_MASTER_ADDR=$host TRAINGATE_MASTER_PORT=29500 TRAINGATE_NODE_RANK=$node
  export TRAINGATE_OUTPUT=$PWD/output TRAINGATE_SCRATCH=$PWD/scratch TRAINGATE_CACHE=${tg_cache:-$PWD/cache}
  ulimit -Sc 0  # a core file would fill the node's disk, and the launch script asks for stacks only without one
  now >started
  cd tree && exec "$BASH" "$tg_in/launch.sh"
}

obey() {
  local word
  read -r word <&8
  [[ -e why ]] || echo "${word/stacks/stop}" >why
  [[ $word != stacks ]] || { kill -USR2 "$1"; sleep 0.5; }
  kill -TERM -- "-$1"
  sleep 5
  kill -KILL -- "-$1"
}

run_test() {
  local pid copier code why=own turns=40
  mkfifo alive control
  exec 8<>control 9<>alive  # the keeper sees `alive` end when this container has no process left
  trap 'cut_short=1; echo terminated >&8' TERM
  : >>log >begun
  exec 7> >(trap '' TERM; exec tee -a log)
  copier=$!
  set -m  # without it a background job, and so the test, ignores SIGINT
  launch >&7 2>&1 7>&- 8>&- 9>&- </dev/null &
  pid=$!
  exec 7>&-
  obey $pid 2>/dev/null &
  while cut_short=; wait $pid 2>/dev/null; code=$?; [[ $cut_short && $code -gt 128 ]]; do :; done
  [[ $code -eq 0 || ! -s why ]] || why=$(<why)
  echo "$code $why $(cat started 2>/dev/null || now) $(now)" >record
  while kill -0 $copier 2>/dev/null && ((turns-- > 0)); do sleep 0.05; done  # a daemon may hold the pipe
  # A JobSet deletes the other slices' pods, and their logs, as soon as one slice has failed.
  [[ $tg_slices -eq 1 ]] || code=0
  exit $code
}

# ---- frames

send_log() {
  local size
  size=$(stat -c %s log 2>/dev/null) && [[ $size -gt $offset ]] || return 0
  echo "log $offset $((size - offset))"
  tail -c +$((offset + 1)) log | head -c $((size - offset))
  offset=$size
}

send_end() { echo "end $(cat record 2>/dev/null)"; }

send_output() {
  local extent=$2
  [[ ! -e damaged ]] || extent=damaged
  echo "output $(stat -c %s "$1") $extent"
  cat "$1"
}

stream() {
  local offset=$1 word turn=0 ended=
  trap 'rm -f sending' EXIT
  : >watched
  until [[ $ended && -e packed ]]; do
    if [[ ! $ended ]]; then
      [[ ! -e ended ]] || ended=1
      send_log
      [[ ! $ended ]] || send_end
    fi
    ((turn++ % 4)) || echo idle
    read -r -t 0.25 word
    case $? in
      0) [[ ! -p control ]] || echo "$word" 1<>control ;;
      1) exit ;;  # traingate has gone
    esac
  done
  : >sending
  send_output output.tar whole
  while read -r -t 300 word; do
    [[ $word != done ]] || { : >fetched; break; }
  done
}

# ---- keep

# Naps without a new process, while a condition holds, for at most so many seconds.
linger() {
  local end=$((SECONDS + $1))
  while [[ $SECONDS -lt $end ]] && eval "$2"; do read -r -t 0.1 -u 6; done
}

parcel_of() {
  local offset=$1
  { send_log; send_end; send_output "$2" "$3"; } 2>/dev/null | gzip -1 | head -c $((tg_parcel + 1)) >parcel
  [[ $(stat -c %s parcel) -le $tg_parcel ]]
}

# The kubelet drops what a container's log holds beyond 10 MiB. So leave all, or else the most that fits.
leave_parcel() {
  local size small
  if ! parcel_of 0 output.tar whole; then
    too_large=1 size=$(stat -c %s log)
    mapfile -t -n 1000 small < <(cd output && find . -type f -size -256k)  # not every tar has -T
    tar -cf - -C output "${small[@]}" >small.tar 2>/dev/null
    : >none.tar
    parcel_of 0 small.tar part || parcel_of 0 none.tar part ||
      parcel_of $((size > tg_parcel ? size - tg_parcel / 2 : 0)) none.tar part
  fi
  echo "parcel $(base64 parcel | tr -d '\n')"
}

await_test() {
  linger 300 '[[ ! -e begun && ! $terminated ]]'
  [[ -e begun ]] || return 0
  [[ $nodes -eq 1 || ! $python ]] || listen_to_peers &
  exec 8<>alive 7<alive 8>&-  # to open a pipe blocks unless it has a writer
  until read -r -t 5 -u 7; [[ $? -eq 1 ]]; do :; done
}

keep() {
  local python code why started ended settled ends_the_rest=
  trap 'terminated=1' TERM
  for python in python3 python ''; do
    [[ $nodes -gt 1 && $python ]] && "$python" -I -S -c 'from socket import create_server' 2>/dev/null && break
  done
  mkfifo nap
  exec 6<>nap
  await_test
  : >ended
  ended=$SECONDS
  [[ ! -e record ]] || read -r code why started _ <record
  [[ $nodes -eq 1 || $code == 0 || $why == stop || $why == peer || $why == own && ! $tg_together ]] || ends_the_rest=1
  started=${started:-0} settled=$((SECONDS + ${started%.*} + 32 - $(date +%s)))
  [[ ! $ends_the_rest || ! $python ]] || tell_peers $settled 2>/dev/null &

  mkdir -p output
  tar -cf output.tar -C output . || : >damaged
  : >>output.tar >packed
  # Most often traingate takes everything and deletes the pod, and nothing need pass through the cluster's logs.
  [[ ! -e watched ]] || linger $((tg_hold < 20 ? tg_hold : 20)) '[[ ! $terminated || ! -e fetched ]]'
  [[ ! $terminated || -e started && ! -e fetched ]] || exit 0
  leave_parcel
  # The others may still be waiting for this pod's name, whose absence DNS caches for 30 s.
  [[ $nodes -eq 1 ]] || linger $((settled - SECONDS)) '[[ ! $terminated ]]'
  [[ ! $ends_the_rest || ! $python ]] || linger 10 '[[ ! -e told && ! $terminated ]]'
  # A pod that is being deleted takes its log along, so it waits as well, until the kubelet's grace is over.
  linger $((ended + tg_hold - SECONDS)) '[[ ($too_large || $terminated) && ! -e fetched ]]'
  linger 3600 '[[ -e sending ]]'
  [[ ! $ends_the_rest || $python || -e fetched ]] || exit "$tg_fail_job"
  exit 0
}

cd "$tg_work" || exit
case $1 in
  test) need_tools; run_test ;;
  keep) need_tools; keep ;;
  stream) stream "$2" ;;
esac
