# Cancel this user's jobs of $project whose runner has been silent for $silence seconds, and print their names.
abandoned() { # FOLDER SECONDS
  [[ -e $1/heartbeat && ! -e $1/detached ]] && (($(date +%s) - $(date -r "$1/heartbeat" +%s) >= $2))
}
queue=$(squeue --me --all --noheader --format='%i|%j|%Z') || fail "Slurm did not list its jobs"

ids=() names=() folders=()
while IFS='|' read -r id name folder; do
  [[ $folder =~ /traingate-$project-[a-z0-9-]+/job-[a-z0-9-]+$ && $name == *"${folder##*/job-}" ]] || continue
  ! abandoned "${folder%/*}" "$silence" || ids+=("$id") names+=("$name") folders+=("${folder%/*}")
done <<<"$queue"
[[ -z $ids ]] || scancel --quiet "${ids[@]}" || fail "Slurm did not cancel the jobs ${ids[*]}"
echo "${names[@]}"

# A run whose jobs all ended by themselves is kept for a week, for `wait` to pick up.
for folder in "${run%/*}"/traingate-"$project"-*; do
  [[ -O $folder && $queue != *"/${folder##*/}/"* ]] && abandoned "$folder" $((7 * 24 * 3600)) && folders+=("$folder")
done
[[ -z $folders ]] || remove "${folders[@]}" || fail "the orphans' folders could not be removed"
