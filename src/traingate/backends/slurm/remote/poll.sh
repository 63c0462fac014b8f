# Say that the runner lives; ask Slurm about $asked (LAUNCH/NAME); then print what is new in $files after $offsets,
# $budget bytes at most. poller.py reads the answer.
cd -- "$run" 2>/dev/null && touch heartbeat

if [[ $asked ]] && queue=$(timeout 60 squeue --me --all --noheader --states=all --sort=i --format='row %j|%T|%r' 2>/dev/null); then
  queue=$(printf 'row %s|\n' "${asked[@]#*/}" | grep -Ff - <(echo "$queue"))
  forgotten=
  for entry in "${asked[@]}"; do
    [[ $queue == *"row ${entry#*/}|"* || ! -e job-${entry%/*}/id ]] || forgotten+=,$(<"job-${entry%/*}/id")
  done
  # The queue comes last and wins: while a job is requeued, the accounts show how its last turn ended.
  # Their other states lag behind, and say nothing about a job that has left the queue.
  [[ -z $forgotten ]] ||
    timeout 60 sacct --allocations --noheader --parsable2 --jobs="${forgotten#,}" --format=JobName,State 2>/dev/null |
    sed -E '/\|(PENDING|RUNNING|REQUEUED|SUSPENDED|RESIZING)/d; s/.*/row &|/'
  printf '%s\nanswered\n' "$queue"
fi

# `wc` opens each file, which makes NFS ask for its true size; `stat` would believe its cache.
declare -A sizes
while read -r size file; do sizes[$file]=$size; done <<<"$(wc -c -- "${files[@]}" 2>/dev/null; echo 0 none)"
grown=0
for i in "${!files[@]}"; do ((${sizes[${files[i]}]:-0} <= offsets[i])) || grown=$((grown + 1)); done
for i in "${!files[@]}"; do
  fresh=$((${sizes[${files[i]}]:-0} - offsets[i]))
  ((fresh > 0)) || continue
  length=$((fresh < budget / grown ? fresh : budget / grown))
  echo "file ${files[i]} $length $((fresh - length))"
  dd if="${files[i]}" iflag=skip_bytes,count_bytes skip="${offsets[i]}" count=$length bs=64K 2>/dev/null
  echo end
done
date '+now %s.%N'
