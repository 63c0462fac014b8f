# Submit each of $launches, whose folders come on standard input, unless that was done before.
# Prints "LAUNCH WHY" for each that Slurm refuses.
trap '' HUP PIPE
cd -- "$run" && new=$(mktemp -d new-XXXXXX) && tar -xzmf - --no-same-owner --no-same-permissions -C "$new" ||
  fail "the job could not be unpacked in $run"
touch heartbeat

# Variables beat a script's #SBATCH lines. And inside an allocation, that job's settings would leak into this one's.
unset "${overruled[@]}" SBATCH_{JOB_NAME,OUTPUT,ERROR,OPEN_MODE,TIMELIMIT,WAIT,ARRAY_INX,GRES,MEM_PER_NODE}
for name in ${SLURM_JOB_ID:+${!SLURM_*} ${!SRUN_*}}; do
  [[ $name =~ ^SLURM_(CONF|JWT|CLUSTERS) ]] || unset "$name"
done

find_by_name() {
  local found
  found=$(squeue --me --noheader --states=all --name="$(<name)" --format='%i %r' | awk '/^[0-9]/ && !/BadConstraints/ {print $1}')
  [[ $found ]] && echo "${found%%$'\n'*}" >id
}

send() {
  local id
  echo "$record queued $(date +%s.%N)" >slurm.log
  if id=$(umask "$users_umask"; trap - HUP PIPE; sbatch --parsable job.sh 2>refusal); then
    # The last word, as in `6;cluster`: a site's wrapper may say more, or drop `--parsable`.
    id=${id##*[[:space:]]} id=${id%%;*}
    echo "$id" >id.new && mv id.new id
  else
    # sbatch can time out, or die, after the controller took the job.
    grep -qiE 'invalid|not available|violates|denied|unrecognized' refusal || find_by_name || return
    id=$(<id) || return
  fi
  # A stop leaves its mark before it looks for the id, so one of the two always sees the other.
  [[ -e id && ! -e ../closed-$1 ]] || scancel "$id"
}

# Whether an earlier try, whose answer was lost, is still waiting for sbatch.
being_sent() {
  local host pid
  [[ ! -e id ]] && read -r host pid <sender || return
  if [[ $host == "$HOSTNAME" ]]; then kill -0 "$pid"; else [[ $(find sender -mmin -2) ]]; fi
}

submit() {
  echo "$HOSTNAME $BASHPID" >"$new/job-$1/sender"
  if ! mv -T "$new/job-$1" "job-$1"; then
    cd "job-$1" || return
    while being_sent; do sleep 0.2; done
    [[ -e id || -e turn-0 ]] || find_by_name || { echo "$HOSTNAME $BASHPID" >sender; send "$1"; }
  else
    cd "job-$1" && send "$1"
  fi
  rm -f sender
}

# Each submission gets a process group of its own, so it finishes even if this script is killed.
set -m
for launch in "${launches[@]}"; do
  [[ ! -e closed-$launch ]] || continue
  submit "$launch" &>/dev/null </dev/null &
  wait $!
  [[ -e job-$launch/id || -e job-$launch/turn-0 || -e closed-$launch ]] && continue
  said=$(with_partitions <"job-$launch/refusal")
  echo "$launch ${said:-sbatch failed and did not say why}"
done
remove "$new"
