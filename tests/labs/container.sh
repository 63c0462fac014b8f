#!/usr/bin/env bash
# Real, throw-away Docker and Podman engines from Debian's packages, each with one locally made
# image (busybox, bash, python3). Needs root.
#
#   container.sh up DIR      start (no-op if running); then: . DIR/env; docker run --rm $CONTAINER_LAB_IMAGE ...
#   container.sh down DIR    stop everything; logs stay in DIR
#
# Knob for `up`: LAB_ENGINES="docker podman"
#
# The engines listen on Unix sockets in DIR and nothing else. Bridges, firewall rules, published
# ports and `--network host` all belong to a private network namespace with no route out: reach
# them with DIR/bin/on-host COMMAND.
. "$(dirname "$0")/common.sh"
. "$(dirname "$0")/sandbox.sh"

configure() {
  rm -rf "${D:?}"/{state,etc,run,bin}; mkdir -p "$D"/{state/docker-client,etc,run,bin}
  make_rootfs "$D/state/rootfs"; tar -C "$D/state/rootfs" -cf "$D/state/rootfs.tar" .; rm -rf "$D/state/rootfs"
  echo "$ENGINES" >"$D/etc/engines"; echo "{}" >"$D/state/docker-client/config.json"
  # Without "dns", Docker would hand containers a public resolver's address.
  cat >"$D/etc/daemon.json" <<CONF
{"hosts": ["unix://$D/run/docker.sock"], "storage-driver": "overlay2", "oom-score-adjust": 0, "dns": ["127.0.0.1"],
 "deprecated-key-path": "$D/etc/docker-key.json"}
CONF
  cat >"$D/etc/containers.conf" <<CONF
[containers]
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
[network]
network_backend = "cni"
network_config_dir = "$D/state/networks"
CONF
}

boot() { # runs inside the sandbox
  cd "$D/state"   # conmon drops a file named "oom" in the working directory
  hostname lab-host; sandbox_mounts; mount -t tmpfs shm /dev/shm
  if grep -qw docker "$D/etc/engines"; then dockerd --config-file "$D/etc/daemon.json" >"$D/log/dockerd.log" 2>&1 & fi
  if grep -qw podman "$D/etc/engines"; then
    CONTAINERS_CONF=$D/etc/containers.conf podman --storage-driver overlay system service --time 0 "unix://$D/run/podman.sock" >"$D/log/podman.log" 2>&1 &
  fi
  wait
}

down() { sandbox_stop; rm -rf "${D:?}"/{env,bin} "$D"/run/*.sock; }

up() {
  if pid_of sandbox >/dev/null && [ -e "$D/env" ]; then echo "already up: . $D/env"; return; fi
  local e want=(runc iptables iproute2 busybox-static catatonit python3 procps); ENGINES=${LAB_ENGINES:-docker podman}
  for e in $ENGINES; do
    case $e in docker) want+=(docker.io) ;; podman) want+=(podman containernetworking-plugins golang-github-containernetworking-plugin-dnsname dnsmasq-base) ;; *) die "unknown engine: $e" ;; esac
  done
  claim_dir 85; down
  apt_install "${want[@]}"
  configure
  trap down EXIT
  sandbox_start
  printf '#!/bin/sh\nexec nsenter -t %s -m -n -u -i -p -C --wdns="$PWD" -- "$@"\n' "$(pid_of sandbox)" >"$D/bin/on-host"; chmod +x "$D/bin/on-host"
  cat >"$D/run/env" <<CONF
export DOCKER_HOST=unix://$D/run/docker.sock DOCKER_CONFIG=$D/state/docker-client CONTAINER_HOST=unix://$D/run/podman.sock
export CONTAINER_LAB_DIR=$D CONTAINER_LAB_IMAGE=$IMAGE CONTAINER_LAB_ENGINES="$ENGINES"
CONF
  . "$D/run/env"
  for e in $ENGINES; do
    wait_for 180 "$e" "$e" version
    "$e" import --change 'CMD ["/bin/bash"]' --change 'ENV PATH=/usr/local/bin:/usr/bin:/bin' "$D/state/rootfs.tar" $IMAGE >>"$D/log/import.log" 2>&1 ||
      die "$e could not import the image (see $D/log/import.log)"
    "$e" run --rm --pull=never $IMAGE python3 -c pass
  done
  mv "$D/run/env" "$D/env"
  trap - EXIT
  echo "up in ${SECONDS}s: . $D/env"
}

case $VERB in
  up) up ;;
  down) [ ! -e "$MARK" ] || down ;;
  _enter) sandbox_enter ;;
  _boot) boot ;;
  *) die "unknown verb: $VERB" ;;
esac
