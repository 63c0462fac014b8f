# What the three labs share. Sourced first by each, with its arguments: VERB DIR.
set -euo pipefail
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH
VERB=${1:-}; [ $# -ge 2 ] || { sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2; exit 2; }
SELF=$(realpath "$0"); D=$(realpath -m "$2"); MARK=$D/.$(basename "$SELF" .sh)-lab
CACHE=${TRAINGATE_DEV_CACHE:-${HOME:-}/.cache/traingate}

die() { echo "${SELF##*/}: $*" >&2; exit 1; }
wait_for() { # SECONDS WHAT COMMAND...
  local end=$((SECONDS + $1)) what=$2; shift 2
  until "$@" >/dev/null 2>&1; do
    [ $SECONDS -lt $end ] || die "timed out waiting for $what (see $D/log)"; sleep 0.2
  done
}
# A pid file holds "PID STARTTIME", so that a recycled pid is never signalled.
stamp() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }
remember() { echo "$2 $(stamp "$2")" >"$D/run/$1.pid"; }
pid_of() {
  local p t; [ -s "$D/run/$1.pid" ] && read -r p t <"$D/run/$1.pid" &&
    [ -n "$t" ] && [ "$(stamp "$p")" = "$t" ] && echo "$p"
}
gone() { ! pid_of "$1"; }
stop() { local p; if p=$(pid_of "$1"); then kill -KILL "$p"; wait_for 30 "$1 to stop" gone "$1"; fi; rm -f "$D/run/$1.pid"; }
free_port() { python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'; }

claim_dir() { # LONGEST: check the machine and DIR, and mark DIR as this lab's
  [ "$(id -u)" = 0 ] || die "needs root"
  [ -d /sys/fs/cgroup/memory ] || die "expected cgroup v1 under /sys/fs/cgroup"
  [[ $D =~ ^[A-Za-z0-9/._-]{1,$1}$ && ! $D =~ ^/(run|var/lib|var/log)/ ]] ||
    die "DIR may hold only letters, digits and /._- ($1 at most) and not lie in /run, /var/lib or /var/log"
  [ -e "$MARK" ] || [ -z "$(ls -A "$D" 2>/dev/null)" ] || die "$D is not empty and is not one of ours"
  umask 022; mkdir -p "$D/log"; touch "$MARK"
}
remove_cgroups() {
  local dir
  [ -e "$D/run/cgroups" ] || return 0
  while read -r dir; do
    [ ! -d "$dir" ] || wait_for 20 "cgroup $dir to empty" find "$dir" -depth -type d -exec rmdir {} +
  done <"$D/run/cgroups"
  rm "$D/run/cgroups"
}

# Labs start side by side, and `apt-get update` fails rather than wait for another, so they take turns.
apt_install() (
  local p missing=()
  exec 9>/run/lock/traingate-labs-apt; flock 9
  for p in "$@"; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$p" 2>/dev/null)" = installed ] || missing+=("$p")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  { wait_for 300 "apt-get update" apt-get update &&
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${missing[@]}"
  } >>"$D/log/install.log" 2>&1 9>&- || die "apt failed (see $D/log/install.log)"
)
conda_install() ( # NAME PACKAGE...: DIR/tools becomes a link to a cached conda-forge environment
  local prefix=$CACHE/labs/$1; shift
  mkdir -p "$CACHE/labs"; exec 9>"$prefix.lock"; flock 9
  if [ ! -e "$prefix/.complete" ]; then
    command -v micromamba >/dev/null || die "needs micromamba, to install $* from conda-forge"
    rm -rf "$prefix"
    micromamba create -y -p "$prefix" -c conda-forge "$@" >>"$D/log/install.log" 2>&1 ||
      die "micromamba failed (see $D/log/install.log)"
    touch "$prefix/.complete"
  fi
  ln -sfn "$prefix" "$D/tools"
)
