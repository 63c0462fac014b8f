# The part of launch.sh for a job with several ranks, or with copies.

# Pieces stay under 1 KiB, so that neither a pipe nor srun mixes two ranks within one. A `+` says that the line goes
# on. It ends soon after the rank's own closing mark, since a daemon may hold the pipe open for ever.
tg_label() {
  local LC_ALL=C first rest more patience=() closing=() deadline=
  trap '' TERM INT HUP
  [[ $BASH_VERSINFO -lt 4 ]] || patience=(-t 0.3)
  while IFS= read -r -n 1 "${closing[@]}" first && [[ -z $deadline || $SECONDS -lt $deadline ]]; do
    rest= more=
    if [[ -n $first ]]; then
      IFS= read -r -n 900 "${patience[@]}" rest && [[ ${#rest} -lt 900 ]] || more=+
    fi
    rest=$first$rest
    if [[ $rest == *$'\036'$tg_id ]]; then
      rest=${rest%?$tg_id} more=+ closing=(-t 1) deadline=$((SECONDS + 2))
    fi
    [[ $more && -z $rest ]] || printf '[rank %s%s] %s\n' "$1" "$more" "$rest"
  done
}

tg_rank_variables() {
  if [[ $tg_copies ]]; then
    export TRAINGATE_COPY=$2 TRAINGATE_MASTER_PORT=$((TRAINGATE_MASTER_PORT + $1))
    [[ $tg_copies == per_device ]] || return 0
    export TRAINGATE_DEVICES=1
    [[ $tg_visible ]] || return 0
    local ids
    IFS=, read -r -a ids <<<"${!tg_visible}"
    [[ ${#ids[@]} -ge $tg_count ]] || ids=()
    export "$tg_visible=${ids[$1]:-$1}"
  elif [[ $tg_world -gt 1 ]]; then
    export RANK=$2 LOCAL_RANK=$1 WORLD_SIZE=$tg_world LOCAL_WORLD_SIZE=$tg_count
    export MASTER_ADDR=$TRAINGATE_MASTER_ADDR MASTER_PORT=$TRAINGATE_MASTER_PORT
    export JAX_COORDINATOR_ADDRESS=$MASTER_ADDR:$MASTER_PORT
  fi
}
