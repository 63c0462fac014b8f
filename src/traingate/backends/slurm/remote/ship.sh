# Unpack the working tree from standard input. It gets its name only when it is whole.
cd -- "$run" && new=$(mktemp -d new-XXXXXX) && tar -xzf - --no-same-owner --no-same-permissions -C "$new" ||
  fail "the working tree could not be unpacked in $run"
mv -T "$new" "$tree" 2>/dev/null || remove "$new"
