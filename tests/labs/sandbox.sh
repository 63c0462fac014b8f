# The sandbox of the container and Kubernetes labs, and the image of all three. Sourced after common.sh.
IMAGE=localhost/lab-python:1

# The sandbox: own network (no route out), PID, mount, UTS and cgroup namespaces. Its cgroups are
# children of the caller's, so whatever limits the caller has still apply. Written for cgroup v1.
sandbox_start() {
  setsid env -i PATH="$PATH" HOME="$D" bash "$SELF" _enter "$D" </dev/null >"$D/log/sandbox.log" 2>&1 &
  wait_for 60 "the sandbox" pgrep -P $! -x catatonit; remember sandbox "$(pgrep -P $! -x catatonit)"
}
sandbox_enter() {
  local ctl path dir
  while IFS=: read -r _ ctl path; do
    ctl=${ctl#name=}; dir=/sys/fs/cgroup/${ctl:-unified}${path%/}/lab-$$
    echo "$dir" >>"$D/run/cgroups"; mkdir "$dir"
    [ "$ctl" != cpuset ] || { cat "$dir/../cpuset.cpus" >"$dir/cpuset.cpus"; cat "$dir/../cpuset.mems" >"$dir/cpuset.mems"; }
    echo $$ >"$dir/cgroup.procs"
  done <<<"$(cat /proc/self/cgroup)"
  exec unshare --pid --fork --kill-child --mount-proc --net --uts --ipc --cgroup catatonit -- bash "$SELF" _boot "$D"
}
sandbox_mounts() { # inside: private /run, /var/lib, /var/log, name service, sysfs and cgroup views
  local ctl
  umount -l /sys; mount -t sysfs sysfs /sys; mount -t tmpfs -o mode=755 cgroup /sys/fs/cgroup
  while IFS=: read -r _ ctl _; do
    if [ -z "$ctl" ]; then mkdir /sys/fs/cgroup/unified; mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified
    else mkdir "/sys/fs/cgroup/${ctl#name=}"; mount -t cgroup -o "${ctl/name=/none,name=}" cgroup "/sys/fs/cgroup/${ctl#name=}"; fi
  done </proc/self/cgroup
  mount -t tmpfs -o mode=755 run /run
  mkdir -p "$D/state/lib" "$D/state/log"; mount --bind "$D/state/lib" /var/lib; mount --bind "$D/state/log" /var/log
  echo "nameserver 127.0.0.1" >/run/resolv.conf; mount --bind /run/resolv.conf /etc/resolv.conf
  echo "127.0.0.1 localhost $(hostname)" >/run/hosts; mount --bind /run/hosts /etc/hosts
  mount --make-rshared /
  ip link set lo up
}
sandbox_stop() { # a PID namespace dies with its first process, and its mounts and links go with it
  stop sandbox; remove_cgroups
}

# A small root file system made of this machine's own Debian files: busybox, bash and python3.
make_rootfs() {
  local r=$1 f py; py=$(realpath /usr/bin/python3)
  mkdir -p "$r"/{usr/{bin,sbin,lib,lib64},etc,tmp,root,proc,sys,dev,run,var}; chmod 1777 "$r/tmp"
  for f in bin sbin lib lib64; do ln -s "usr/$f" "$r/$f"; done
  cp /bin/busybox /bin/bash "$py" "$r/usr/bin/"; ln -s "${py##*/}" "$r/usr/bin/python3"; ln -s python3 "$r/usr/bin/python"
  tar -C /usr/lib --exclude='config-3*' --exclude=test -c "${py##*/}" | tar -C "$r/usr/lib" -x
  ldd /bin/busybox /bin/bash "$py" "/usr/lib/${py##*/}"/lib-dynload/*.so 2>/dev/null | grep -o '/[^ ]* (0x' | cut -d' ' -f1 | sort -u |
    while read -r f; do mkdir -p "$r${f%/*}"; cp -L "$f" "$r$f"; done || true
  for f in $(/bin/busybox --list); do [ -e "$r/usr/bin/$f" ] || ln -s busybox "$r/usr/bin/$f"; done
  echo 'root:x:0:0::/root:/bin/bash' >"$r/etc/passwd"; echo 'root:x:0:' >"$r/etc/group"
  echo 'hosts: files dns' >"$r/etc/nsswitch.conf"; printf 'ID=lab\nPRETTY_NAME="lab image"\n' >"$r/etc/os-release"
  chroot "$r" python3 -c 'import json, socket, ssl'
}
