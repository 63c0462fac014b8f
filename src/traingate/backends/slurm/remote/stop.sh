# Cancel $launches with one call, after asking those in $stacks for their stacks.
cd -- "$run" 2>/dev/null || exit 0
# By name, not by the saved id: Slurm may have given an old id to another job, and a submission may have lost its answer.
ids_of() {
  local launch names= queue
  for launch; do [[ ! -e job-$launch/name ]] || names+=,$(<"job-$launch/name"); done
  [[ -z $names ]] || queue=$(squeue --me --all --noheader --name="${names#,}" --format=%i) || return
  sed -n '/^[0-9]/p' <<<"$queue"
}

touch "${launches[@]/#/closed-}"
if ids=$(ids_of "${stacks[@]}") && [[ $ids ]]; then
  timeout 2 scancel --quiet --signal=USR2 $ids
  sleep 0.5
fi
ids=$(ids_of "${launches[@]}") || fail "Slurm did not say which jobs to cancel"
[[ -z $ids ]] || scancel --quiet $ids || fail "Slurm did not cancel the jobs" $ids
