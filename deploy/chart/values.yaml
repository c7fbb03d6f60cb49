image:
  # Required: where you pushed the image built from deploy/Containerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullSecrets: []

# Required: s3://bucket/prefix, a read-only http(s) URL, or a directory that every node has.
store: ""
s3:
  region: ""
  endpoint: ""

# Certificates of private CAs, in PEM form: `--set-file ca=ca.pem`. The daemon, the indexer and gc trust them beside
# the public CAs.
ca: ""

# The proxy of the daemon, the indexer and gc. A URL with a password is refused here: put it in each credentialsSecret,
# as HTTPS_PROXY and HTTP_PROXY.
proxy:
  # Such as http://proxy.example:3128.
  url: ""
  # Hosts, domains and address ranges to reach directly, with commas between them.
  noProxy: ""

# A Secret with any of AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_SESSION_TOKEN, CASFS_SHARED_CACHE, HTTPS_PROXY and
# HTTP_PROXY. Without one, the daemon uses the node's own role.
credentialsSecret: ""

# Keys of the daemon's TOML file: the long options of `casfs daemon`, and state-dir. The cache is /var/lib/casfs, and
# what cannot be fetched again is in /var/lib/casfs-state.
daemon:
  cache-size: 50G
  memory-size: 256M
  lazy: true
  # Publish what pods read as they start. Nodes must then be allowed to write under learned/ in the store.
  learn: false
  log-format: json

# Images to keep on every node, such as {image: registry.example/team/model:v3, all: false}.
# Without `all`, only what the image's profile reads is fetched.
warm: []

# Where releases go on the host. It must be writable and allow programs to run.
prefix: /opt/casfs

# The key of a taint that your node pools give to new nodes. The installer removes it once its pod is Ready.
# The installer's pods then get the right to change nodes.
startupTaint: ""

# Add the RuntimeClass `casfs`, whose pods are restored from checkpoints. Turning it on restarts containerd once.
# Nodes make checkpoints only with `save-checkpoints: true` under `daemon`.
podRestore: false

containerd:
  # Edit containerd's configuration and restart it once. Turn this off if the node image has it already.
  configure: true
  # On k3s and RKE2, these two defaults stand for their own places.
  config: /etc/containerd/config.toml
  # Snapshots go under this folder. The default stands for the `root` of that configuration, if `configure` is on.
  # It cannot change after the install.
  root: /var/lib/containerd
  # By default, the one in that configuration.
  socket: ""

metrics:
  # Listen on the node's address instead of loopback. The port has no authentication, and shows image names.
  expose: false
  port: 9417

monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator. The first needs metrics.expose.
  podMonitor: false
  rules: false
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false
  labels: {}

installer:
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  maxUnavailable: 10%
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# A CronJob that runs `casfs gc`, with the options of these names. It needs an s3:// store.
gc:
  # Such as "17 3 * * *". Without one there is no CronJob.
  schedule: ""
  grace: 30d
  keepLast: 0
  keepWithin: ""
  keepTags: []
  # The tags that keepLast and keepWithin may remove, such as ["app:build-*"]. ["*"] is every tag of every name.
  match: []
  # gc may delete, which nodes should not. So it has a role of its own, or a Secret with the AWS_* variables.
  serviceAccountName: ""
  credentialsSecret: ""
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []

# Indexes the images of pods, and merges what nodes learn. Whoever can read the store can then read those images.
indexer:
  # Where to watch pods. With none, there is no indexer. It can read every Secret of these namespaces.
  namespaces: []
  # It writes to the store: with the AWS_* keys of this Secret, or with a role that these annotations name.
  credentialsSecret: ""
  serviceAccountAnnotations: {}
  # For `casfs index`, such as --all-platforms.
  options: []
  # The most Jobs at once, and what each asks for.
  parallel: 2
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # For a registry or store that only the nodes can reach.
  hostNetwork: false
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []

# Placeholder pods that keep spare nodes running, and give way at once to any ordinary pod.
buffer:
  replicas: 0
  # Below every ordinary pod (0), and not below the cluster autoscaler's cut-off (-10), or it would add no node.
  priority: -5
  # What one placeholder holds: the size of the pod that you want room for, such as {nvidia.com/gpu: 1}.
  resources:
    cpu: "1"
    memory: 1Gi
  nodeSelector: {}
  tolerations: []
