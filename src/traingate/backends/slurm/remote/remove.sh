# Remove the folders of $launches, with their raw logs and secrets.
cd -- "$run" 2>/dev/null || exit 0
touch "${launches[@]/#/closed-}"
remove "${launches[@]/#/job-}" || fail "the jobs' folders in $run could not be removed"
