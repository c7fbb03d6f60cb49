image:
  # Required: where you pushed the image built from deploy/Containerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullSecrets: []

# Required: s3://bucket/prefix, az://container@account/prefix, gs://bucket/prefix, a read-only http(s) URL, or a
# directory that every node has.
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

# A Secret with the store's credentials: AWS_* keys, AZURE_* variables, or a key file's content as
# GOOGLE_APPLICATION_CREDENTIALS. It may also have CASFS_SHARED_CACHE, HTTPS_PROXY and HTTP_PROXY. Without one, the
# daemon uses the node's own role or identity.
credentialsSecret: ""

signing:
  # Nodes use only what a trusted key has signed. Without this, whoever can write to the store decides what pods run.
  enabled: true
  # The public keys that nodes trust, in PEM form: `--set-file signing.trust=ci.pub`. With none, the chart makes a key,
  # and keeps it in the Secret RELEASE-signing-key.
  trust: ""
  # With `trust`: a Secret that has one of those keys as signing.key, for the indexer, and for a gc that removes tags.
  secret: ""

# Volumes of the CSI driver `casfs`, through which a pod mounts a model from the store.
csi:
  enabled: true
  # Run only this driver, in a pod, and install nothing on the host. Pulls are then not lazy.
  only: false
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # Names that a namespace may mount besides those under its own and public/, such as {serving: [models/], "*": [base]}.
  allow: {}
  # Of the driver's pod, with `only`. Give it no memory limit: if it is killed, its readers fail.
  resources:
    requests: {cpu: 100m, memory: 512Mi}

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
# Nodes make checkpoints only with `save-checkpoints: true` under `daemon`. The installer's pods get the right to create Events.
podRestore: false
# With podRestore: a Secret that has the checkpoint key as checkpoint.key. With none, the chart makes
# RELEASE-checkpoint-key.
checkpointKeySecret: ""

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

# A CronJob that runs `casfs gc`, with the options of these names. It needs an s3://, az:// or gs:// store.
gc:
  # Such as "17 3 * * *". Without one there is no CronJob.
  schedule: ""
  grace: 30d
  keepLast: 0
  keepWithin: ""
  keepTags: []
  # The tags that keepLast and keepWithin may remove, such as ["app:build-*"]. ["*"] is every tag of every name.
  match: []
  # gc may delete, which nodes should not. So it has a role of its own, or a Secret with the store's variables.
  serviceAccountName: ""
  credentialsSecret: ""
  # Such as {azure.workload.identity/use: "true"}.
  podLabels: {}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []

# Indexes the images of pods, and merges what nodes learn. Whoever can read the store can then read those images.
indexer:
  # Where to watch pods. With none, there is no indexer. It can read every Secret of these namespaces.
  namespaces: []
  # It writes to the store: with the variables of this Secret, or with a role that these annotations name.
  credentialsSecret: ""
  serviceAccountAnnotations: {}
  # Such as {azure.workload.identity/use: "true"}.
  podLabels: {}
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
