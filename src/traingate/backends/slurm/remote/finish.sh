# Remove the run's folder; and the cache too, if nothing was put there and no other run may be about to.
remove "$run" || fail "$run could not be removed"
cd -- "${run%/*}" 2>/dev/null || exit 0
others=(traingate-"$project"-*)
[[ $others ]] || rmdir cache-"$project"/data/shared cache-"$project"{/data,} 2>/dev/null
exit 0
