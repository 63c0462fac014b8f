# Print the output folder of $launch as a tar, or nothing if it is empty. Without $turn, that of its last turn.
cd -- "$run/job-$launch" 2>/dev/null || exit 0
[[ $turn ]] || { turn=0; while [[ -e turn-$((turn + 1)) ]]; do turn=$((turn + 1)); done; }
chmod -R u+rX "turn-$turn/output" 2>/dev/null
cd "turn-$turn/output" 2>/dev/null && [[ $(ls -A) ]] || exit 0
tar -cf - . | gzip -1
# 1 means only that a file changed while it was read, as under a job that is still being stopped.
((PIPESTATUS[0] <= 1)) || fail "the job's output could not be read"
