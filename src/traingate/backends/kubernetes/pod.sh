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

# ---- Pods find one another, and learn that one has gone, by the cluster's DNS: bash can't listen on a port.

host_of() { host=${tg_jobs[$1 / tg_hosts]}-$(($1 % tg_hosts)).$tg_id; }

# Opening a UDP socket looks the name up and sends nothing. The name is absolute, so no other domain can answer.
known() {
  local key rest
  [[ $domain ]] || while read -r key domain rest; do [[ $key != search ]] || break; done </etc/resolv.conf
  true 2>/dev/null >"/dev/udp/$1${domain:+.$domain.}/9"
}

# One answer proves nothing: a server may lag or be down. This pod's own name shows that DNS works.
vanished() {
  local name=$1 round try host
  host_of $node
  for round in 1 2 3; do
    for try in 1 2 3 4 5 6 7 8; do ! known "$name" || return 1; done
    known "$host" || return 1
    [[ $round -eq 3 ]] || sleep 0.5
  done
}

await_peers() {
  local peer host limit=180
  for peer in $node $(for ((peer = 0; peer < nodes; peer++)); do echo $peer; done); do
    host_of $peer
    until known "$host"; do
      if [[ $limit && $SECONDS -gt $limit ]]; then
        echo "traingate: this pod's own name, $host, does not resolve; the cluster's DNS must work for several nodes"
        return 1
      fi
      sleep 0.5
    done
    limit=
  done
}

# Node 0 watches all the others, and they watch node 0.
watch_peers() {
  local peer host
  until [[ -e started ]]; do sleep 1; done
  while sleep 2; do
    for ((peer = node ? 0 : 1; peer < (node ? 1 : nodes); peer++)); do
      host_of $peer
      vanished "$host" || continue
      : >peer-gone
      echo peer 1<>control
      return
    done
  done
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
  local size
  if ! parcel_of 0 output.tar whole; then
    too_large=1 size=$(stat -c %s log)
    (cd output && find . -type f -size -256k | tar -cf - -T -) >small.tar 2>/dev/null
    : >none.tar
    parcel_of 0 small.tar part || parcel_of 0 none.tar part ||
      parcel_of $((size > tg_parcel ? size - tg_parcel / 2 : 0)) none.tar part
  fi
  echo "parcel $(base64 parcel | tr -d '\n')"
}

# The Service `ID-busy` has an address while any pod's test runs. To leave is to tell the others to stop, so a pod
# that passed stays as long. One that failed stays until they can't have missed its name, which DNS caches for 30 s.
stay_for_peers() {
  local code started
  read -r code _ <record
  started=$(<started) started=${started%.*}
  linger $((started + 5 - $(date +%s))) '[[ ! $terminated ]]'
  until [[ $terminated || -e peer-gone ]] || vanished "$tg_id-busy"; do
    [[ $tg_together && $code == 0 || $(date +%s) -lt $((started + 35)) ]] || break
    linger 2 '[[ ! $terminated ]]'
  done
}

keep() {
  local ended
  trap 'terminated=1' TERM
  mkfifo nap
  exec 6<>nap
  linger 300 '[[ ! -e begun && ! $terminated ]]'
  [[ $nodes -eq 1 || ! $tg_together ]] || watch_peers &
  if [[ -e begun ]]; then
    exec 8<>alive 7<alive 8>&-  # to open a pipe blocks unless it has a writer
    until read -r -t 5 -u 7; [[ $? -eq 1 ]]; do :; done
  fi
  : >ended
  ended=$SECONDS
  mkdir -p output
  tar -cf output.tar -C output . || : >damaged
  : >>output.tar >packed
  # Most often traingate takes everything and deletes the pod, and nothing need pass through the cluster's logs.
  [[ ! -e watched ]] || linger $((tg_hold < 20 ? tg_hold : 20)) '[[ ! $terminated || ! -e fetched ]]'
  [[ ! $terminated || -e started && ! -e fetched ]] || exit 0
  leave_parcel
  [[ $nodes -eq 1 || ! -e started ]] || stay_for_peers 2>/dev/null
  # A pod that is being deleted takes its log along, so it waits as well, until the kubelet's grace is over.
  linger $((ended + tg_hold - SECONDS)) '[[ ($too_large || $terminated) && ! -e fetched ]]'
  linger 3600 '[[ -e sending ]]'
}

cd "$tg_work" || exit
case $1 in
  test) need_tools; run_test ;;
  keep) need_tools; keep; exit 0 ;;
  stream) stream "$2" ;;
esac
