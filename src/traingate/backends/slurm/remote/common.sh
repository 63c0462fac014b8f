# The start of every script in this folder. They run on the login node, under bash 4.2 or newer, with the variables
# that backend.py passes. layout.py draws the folders. The last line on standard error is the message for the user.
fail() { echo "$*" >&2; exit 1; }
remove() { rm -rf -- "$@" 2>/dev/null || { chmod -R u+rwX -- "$@" 2>/dev/null; sleep 1; rm -rf -- "$@"; }; }
one_line() { sed -E 's/^s[a-z]+: (error: )?//; s/^(Batch job submission failed|allocation failure): //' | paste -sd ';' | sed 's/;/; /g'; }
with_partitions() {
  local said; said=$(one_line)
  [[ ${said,,} != *'invalid partition'* ]] || said+="; the partitions are $(sinfo -h -o %R | paste -sd , | sed 's/,/, /g')"
  echo "$said"
}

# A user's defaults would change what the tools print, or make them pass over a job.
unset CDPATH "${hidden[@]}" ${!SQUEUE_*} ${!SACCT_*} ${!SCANCEL_*} ${!SINFO_*}
[[ -z $clusters ]] || export SLURM_CLUSTERS=$clusters
shopt -s nullglob
users_umask=$(umask)
umask 077
[[ $run == /* ]] || run=$HOME/${run#./}
cd /
