#!/usr/bin/env bash
# A real, throw-away, one-node Kubernetes cluster that runs pods: etcd, the control plane, CoreDNS and
# the kubelet from conda-forge; containerd, runc and the CNI plugins from Debian. Needs root.
#
#   kubernetes.sh up DIR      start (no-op if running); then: . DIR/env; kubectl get nodes
#   kubernetes.sh down DIR    stop everything; logs stay in DIR
#
# Knobs for `up`: LAB_GPUS=8 LAB_TPUS=4 LAB_API_PORT=<free> LAB_CRDS=<file or folder to apply>
#
# The machine's own network namespace gets one listener: the API server on 127.0.0.1.
# Accelerators are only counted. Headless Services resolve through CoreDNS; there is no
# kube-proxy, so ClusterIPs lead nowhere. The only workload image is $K8S_LAB_IMAGE.
. "$(dirname "$0")/common.sh"
. "$(dirname "$0")/sandbox.sh"
VERSION=1.34.3 NODE=lab-node GW=10.78.0.1 PAUSE=localhost/lab-pause:1

make_image() { # ROOTFS NAME COMMAND_JSON OUT: a one-layer archive, as `docker save` writes
  local t; t=$(mktemp -d "$D/state/image.XXXXXX"); tar -C "$1" -cf "$t/layer.tar" .
  printf '{"architecture":"%s","os":"linux","config":{"Env":["PATH=/usr/local/bin:/usr/bin:/bin"],"Cmd":%s},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$(dpkg --print-architecture)" "$3" "$(sha256sum <"$t/layer.tar" | cut -d' ' -f1)" >"$t/config.json"
  printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$2" >"$t/manifest.json"
  tar -C "$t" -cf "$4" manifest.json config.json layer.tar; rm -rf "$t" "$1"
}

kubeconfig() { # PORT TOKEN
  cat <<CONF
apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://127.0.0.1:$1", certificate-authority: $D/etc/api.crt}}]
users: [{name: admin, user: {token: "$2"}}]
contexts: [{name: lab, context: {cluster: lab, user: admin, namespace: default}}]
current-context: lab
CONF
}

configure() {
  rm -rf "${D:?}"/{state,etc,run,bin}; mkdir -p "$D"/{state/pause,etc/cni,run,bin}; chmod 700 "$D/etc"
  local token; token=$(openssl rand -hex 16)
  openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=lab -keyout "$D/etc/api.key" -out "$D/etc/api.crt" \
    -addext "subjectAltName=IP:127.0.0.1,IP:$GW,DNS:localhost" -addext keyUsage=digitalSignature,keyEncipherment,keyCertSign 2>/dev/null
  openssl genrsa -out "$D/etc/sa.key" 2048 2>/dev/null
  echo "$token,admin,admin,system:masters" >"$D/etc/tokens.csv"
  kubeconfig 6443 "$token" >"$D/etc/inside.kubeconfig"; kubeconfig "$PORT" "$token" >"$D/etc/kubeconfig"
  make_rootfs "$D/state/rootfs"; make_image "$D/state/rootfs" $IMAGE '["bash"]' "$D/state/python.tar"
  cp /usr/bin/catatonit "$D/state/pause/pause"; make_image "$D/state/pause" $PAUSE '["/pause","-P"]' "$D/state/pause.tar"
  cat >"$D/etc/cni/10-lab.conflist" <<CONF
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true, "ipMasq": false,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "${GW%.*}.0/24", "gateway": "$GW"}]]}}]}
CONF
  cat >"$D/etc/containerd.toml" <<CONF
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$PAUSE"
  restrict_oom_score_adj = true   # root lacks CAP_SYS_RESOURCE here
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "$D/etc/cni"
CONF
  cat >"$D/etc/Corefile" <<CONF
cluster.local in-addr.arpa {
  bind $GW
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $D/etc/inside.kubeconfig lab
  }
}
. {
  bind $GW
  template ANY ANY {
    rcode NXDOMAIN
  }
}
CONF
  cat >"$D/etc/kubelet.yaml" <<CONF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
address: $GW
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}   # reachable only inside the sandbox
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failSwapOn: false
protectKernelDefaults: true
makeIPTablesUtilChains: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
clusterDNS: [$GW]
clusterDomain: cluster.local
resolvConf: ""
imageGCHighThresholdPercent: 100   # an image that is collected cannot be pulled again
evictionHard: {memory.available: 100Mi}
CONF
}

boot() { # runs inside the sandbox
  local s; export PATH=$D/tools/bin:$PATH KUBECONFIG=$D/etc/inside.kubeconfig
  hostname $NODE; sandbox_mounts
  # The kubelet would rewrite these machine-wide settings. Give it private copies instead.
  for s in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${s#*=}" >"/run/${s//\//.}"; mount --bind "/run/${s//\//.}" "/proc/sys/${s%=*}"
  done
  ip link add cni0 address 02:00:00:00:78:01 type bridge; ip addr add $GW/24 dev cni0; ip link set cni0 up
  etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380 >"$D/log/etcd.log" 2>&1 &
  containerd --config "$D/etc/containerd.toml" >"$D/log/containerd.log" 2>&1 &
  kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=$GW --secure-port=6443 \
    --tls-cert-file="$D/etc/api.crt" --tls-private-key-file="$D/etc/api.key" --token-auth-file="$D/etc/tokens.csv" \
    --authorization-mode=RBAC --service-account-issuer=lab --service-account-key-file="$D/etc/sa.key" \
    --service-account-signing-key-file="$D/etc/sa.key" --service-cluster-ip-range=10.79.0.0/24 \
    --kubelet-preferred-address-types=InternalIP --allow-privileged >"$D/log/apiserver.log" 2>&1 &
  wait_for 180 containerd ctr version
  for s in pause python; do ctr -n k8s.io images import "$D/state/$s.tar"; done
  wait_for 240 "the API server" kubectl get --raw /readyz
  kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 --root-ca-file="$D/etc/api.crt" \
    --service-account-private-key-file="$D/etc/sa.key" --flex-volume-plugin-dir=/run/flex >"$D/log/controller-manager.log" 2>&1 &
  kube-scheduler --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 >"$D/log/scheduler.log" 2>&1 &
  kubelet --config="$D/etc/kubelet.yaml" --kubeconfig="$KUBECONFIG" --node-ip=$GW --volume-plugin-dir=/run/flex >"$D/log/kubelet.log" 2>&1 &
  coredns -conf "$D/etc/Corefile" >"$D/log/coredns.log" 2>&1 &
  wait
}

k() { "$D/tools/bin/kubectl" --kubeconfig "$D/etc/kubeconfig" --cache-dir "$D/state/cache" "$@"; }
schedulable() {
  [ "$(k get node $NODE -o jsonpath='{.status.conditions[?(@.type=="Ready")].status}{.spec.taints}{.status.allocatable.nvidia\.com/gpu}')" = "True$1" ]
}
down() { stop api; sandbox_stop; rm -rf "${D:?}"/{env,bin}; }

up() {
  if pid_of sandbox >/dev/null && pid_of api >/dev/null && [ -e "$D/env" ]; then echo "already up: . $D/env"; return; fi
  claim_dir 200; down
  apt_install containerd runc containernetworking-plugins iptables iproute2 busybox-static catatonit socat openssl python3 procps
  conda_install kubernetes-$VERSION kubernetes-{server,node,client}=$VERSION etcd coredns
  PORT=${LAB_API_PORT:-$(free_port)}
  configure
  trap down EXIT
  sandbox_start
  local enter gpus=${LAB_GPUS:-8}; enter="nsenter -t $(pid_of sandbox)"
  echo "exec $enter -n socat - TCP4:127.0.0.1:6443,nodelay" >"$D/run/relay"
  setsid socat "TCP4-LISTEN:$PORT,bind=127.0.0.1,reuseaddr,fork,nodelay,backlog=128" "EXEC:sh $D/run/relay,nofork" </dev/null >"$D/log/socat.log" 2>&1 &
  remember api $!
  printf '#!/bin/sh\nexec %s -m -n -u -i -p -C --wdns="$PWD" -- "$@"\n' "$enter" >"$D/bin/on-node"; chmod +x "$D/bin/on-node"
  ln -s "$D/tools/bin/kubectl" "$D/bin/kubectl"
  wait_for 300 "the node to register" k get node $NODE
  k patch node $NODE --subresource=status --type=merge \
    -p "{\"status\":{\"capacity\":{\"nvidia.com/gpu\":\"$gpus\",\"google.com/tpu\":\"${LAB_TPUS:-4}\"}}}" >/dev/null
  wait_for 240 "a schedulable node" schedulable "$gpus"
  wait_for 180 "the default service account" k get serviceaccount/default configmap/kube-root-ca.crt
  if [ -n "${LAB_CRDS:-}" ]; then
    k apply --server-side -f "$LAB_CRDS" >/dev/null; wait_for 180 "the CRDs" k wait --for=condition=Established crd --all
  fi
  cat >"$D/env" <<CONF
export KUBECONFIG=$D/etc/kubeconfig KUBECACHEDIR=$D/state/cache PATH=$D/bin:\$PATH
export K8S_LAB_DIR=$D K8S_LAB_NODE=$NODE K8S_LAB_IMAGE=$IMAGE K8S_LAB_SERVER=https://127.0.0.1:$PORT
CONF
  trap - EXIT
  echo "up in ${SECONDS}s: . $D/env; kubectl get nodes"
}

case $VERB in
  up) up ;;
  down) [ ! -e "$MARK" ] || down ;;
  _enter) sandbox_enter ;;
  _boot) boot ;;
  *) die "unknown verb: $VERB" ;;
esac
