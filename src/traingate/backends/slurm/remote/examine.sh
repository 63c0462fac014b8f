# Try what a job needs, and print "NAME EXIT_CODE WORDS" for each.
try() { local said; said=$("$2" 2>&1 </dev/null); echo "$1 $? $(with_partitions <<<"$said")"; }
controller() { timeout 20 squeue --me --noheader >/dev/null && sbatch --version; }
request() { timeout 20 sbatch --test-only --time=1 "${options[@]}" --wrap=true; }
writable() { local folder=${run%/*}/; while [[ ! -e $folder ]]; do folder=$(dirname -- "$folder"); done; [[ -d $folder && -w $folder ]]; }
accounts() { timeout 20 sacct --noheader --allocations --starttime=now >/dev/null; }
pyxis() { [[ $(srun --help) == *--container-image* ]]; }
apptainer() { command apptainer --version; }

try slurm controller
try request request
try workdir writable
try accounting accounts
try runtime "$runtime"
