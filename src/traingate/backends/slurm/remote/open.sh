# Make the run's folder, and list what it already has.
(umask "$users_umask"; mkdir -p -- "${run%/*}") && mkdir -p -- "$run" && cd -- "$run" && touch heartbeat ${detached:+detached} ||
  fail "the run's folder could not be made in ${run%/*}; choose another \`workdir\`"
ls
