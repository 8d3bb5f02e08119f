# The cluster's folder in the results repo. Required.
cluster: ""

# A rotation needs a release of its own. For two releases to share one values file, give one `audits` and the other `rotation`.
part: ""

image:
  repository: "" # Required. `keelwatch image push` puts the image there.
  tag: "" # The chart's appVersion by default.
  pullPolicy: IfNotPresent
imagePullSecrets: [] # Each must be in the namespaces of the per-node Jobs too.

results:
  url: "" # Required. HTTPS or SSH, with no credentials in it.
  branch: "" # The repo's default branch by default. In a large fleet, give each cluster its own.
  # An existing Secret. For HTTPS it has the key `token`; for SSH, `ssh-privatekey` and `known_hosts`.
  secret: ""
  githubAppId: "" # To sign in as a GitHub App over HTTPS. The Secret then has the key `private-key`.
  user: "" # Only for a server that checks the user name that comes with a token.
  caConfigMap: "" # An existing ConfigMap with the key `ca.crt`, for a server with a private CA.

# For Git over HTTPS, the forge and webhooks. The API server is always reached directly.
proxy:
  url: "" # Such as http://proxy.example.com:3128.
  secret: "" # In place of that, for a URL with a password: an existing Secret with the key `url`.
  noProxy: [] # Such as [.svc, .example.com].

logFormat: text # Or json.

clock:
  enabled: true
  schedule: "7 * * * *"
  timeZone: Etc/UTC
  suspend: false
  activeDeadlineSeconds: 420 # Two tries, each of a 22 s watch and up to 2 min for Git.
  config: {} # The `clock:` section of the config file, such as {maxSkew: 5s, ntp: ntp.example.com}.

network:
  enabled: true
  schedule: "37 * * * *"
  timeZone: Etc/UTC
  suspend: false
  activeDeadlineSeconds: 1200 # Add 1 s for every node above 300, and twice any `duration`.
  # The `network:` section of the config file, such as {hostNetwork: false, targets: [dns://example.com]}.
  # The Job is given the access that `hostNetwork` and `nodeConditions` need.
  config: {}
  nwpdConfig: {} # network-problem-detector's agent config, as it stands, to run its jobs.
  resources: {requests: {cpu: 20m, memory: 64Mi}, limits: {memory: 1Gi}} # It holds every probe's outcome.
  # Probes without a break, with the settings above. It takes the place of the sweep, whose CronJob is then suspended.
  watch:
    enabled: false
    schedule: "37 * * * *"
    timeZone: Etc/UTC
    suspend: false
    duration: 75m # Longer than the time between starts. A watch ends early once the next one has taken over.
    activeDeadlineSeconds: 9600 # Twice the duration, for a pod that is replaced late in its run, and ten minutes.
    backoffLimit: 6
    metricsPort: 9090 # 0 for no metrics.
    podMonitor: # It needs the Prometheus Operator.
      enabled: false
      labels: {} # Those that your Prometheus selects PodMonitors by.
      interval: 30s
      metricRelabelings: []

certs:
  enabled: true
  schedule: "17 * * * *"
  timeZone: Etc/UTC
  suspend: false
  activeDeadlineSeconds: 900 # With `hosts`, add 1 s for every node above 1,000.
  # The `certs:` section of the config file, such as {hosts: true, endpoints: [registry.example.com:443]}.
  # `secrets: true` gives the Job the right to read every Secret, and `hosts: true` the right to start pods on every node.
  config: {}

mesh:
  enabled: true
  schedule: "27 * * * *"
  timeZone: Etc/UTC
  suspend: false
  activeDeadlineSeconds: 600
  readIssuer: false # Lets the Job read Linkerd's issuer Secret, with its key. Linkerd's namespace must exist.
  config: {} # The `mesh:` section of the config file, such as {policies: [skip-outbound-443]}.
  resources: {requests: {cpu: 20m, memory: 64Mi}, limits: {memory: 1Gi}} # It reads every pod.

# Keeps a pull request open in the results repo while findings differ from the accepted baseline.
review:
  enabled: false
  schedule: "52 * * * *"
  timeZone: Etc/UTC
  suspend: false
  activeDeadlineSeconds: 1200
  # The `forge:` section of the config file. Most of it follows from results.url, so {kind: gitea} is often enough.
  forge: {}
  secret: "" # An existing Secret with the key `token`. By default the Git token is used, which needs HTTPS.
  caConfigMap: "" # As results.caConfigMap, which is the default.
  config: {} # The `review:` section, such as {confirmRuns: 3}.
  resources: {requests: {cpu: 20m, memory: 128Mi}, limits: {memory: 1Gi}} # It reads the whole history.

# Thins this cluster's old runs, since every Job fetches all that the branch holds.
prune:
  enabled: true
  schedule: "22 3 * * *"
  timeZone: Etc/UTC
  suspend: false
  activeDeadlineSeconds: 600
  config: {} # The `prune:` section, such as {keepAll: 14d}.
  resources: {requests: {cpu: 20m, memory: 128Mi}, limits: {memory: 1Gi}}

# A rotation. It runs in a release of its own, in which the jobs above are off.
rotation:
  id: "" # Its name. With none, there is no rotation.
  kind: root-ca # Or leaves, etcd-ca, front-proxy-ca, service-account-key or mesh-anchor.
  namespace: "" # For its record, its keys and the Jobs on the hosts. By default the release's with `-rotation` added.
  until: "" # By default the last stage that no outside client notices. To advance this is the approval. A rollback always goes to the end.
  action: run # Or rollback, or abort.
  attempt: 1 # Raise it to try again after a failure, or to continue after a pause.
  args: [] # More flags of `keelwatch rotate run` or `rollback`, such as [--max-parallel=5, --exclude-namespace=batch].
  runArgs: [] # Those that only `run` has, such as [--ca-secret=new-root].
  activeDeadlineSeconds: 86400
  resources: {requests: {cpu: 20m, memory: 128Mi}, limits: {memory: 1Gi}} # It reads every pod.

# Renews the leaves when they are due. Like a rotation, it needs a release of its own, which it may share with one.
renewal:
  enabled: false
  schedule: 0 2 * * 2-4 # Inside the window.
  timeZone: Etc/UTC
  suspend: false
  window: Tue-Thu 02:00-05:00 # A renewal that does not finish within it continues in the next.
  expiringWithin: 60d
  args: [] # More flags of `keelwatch rotate run leaves`.
  activeDeadlineSeconds: 14400
  backoffLimit: 1
  resources: {requests: {cpu: 20m, memory: 128Mi}, limits: {memory: 1Gi}}

report: {} # The `report:` section, such as {maxAge: 6h}.

# Findings that do not count, such as {code: clock.node-skew, subject: node/lab-*, reason: No NTP yet, expires: 2027-01-31}.
waivers: []

# Who may run the audits that only read, and `rotate plan`, as a pull request's pipeline does: subjects of a ClusterRoleBinding.
readers: []

alerts:
  # An existing Secret with any of the keys `notify-url` and `heartbeat-url-JOB`, such as `heartbeat-url-clock`.
  secret: ""
  notifyOn: fail # Or warn, or unknown.
  alertmanagers: [] # Each replica, such as [http://alertmanager.monitoring:9093]. Or the Secret's key `alertmanager-url`.
  pushgateway: "" # Such as http://pushgateway.monitoring:9091.

# The pods that run on each node, for the network audit, `clock.config.agents` and `certs.config.hosts`.
agents:
  # Whoever may create Jobs in a namespace can read its Secrets, so these are apart from the Git credentials.
  namespace: "" # For the pod network. The release's namespace with `-agents` added, by default.
  hostNamespace: "" # For the host's network and files. The release's with `-host` added, by default.
  createNamespace: true
  admissionPolicy: true # Pins what may be started there. It needs Kubernetes 1.30.
  networkPolicy: true
  port: 12990
  labels: {}
  priorityClassName: ""
  resources: {} # Laid over the pods' own, for a quota or a LimitRange. Such as {limits: {cpu: 500m}}.

# For every job.
fixedUser: true # Pods run as user 65532. Set it to false where the platform assigns the user, as OpenShift does.
startingDeadlineSeconds: 300
backoffLimit: 1
successfulJobsHistoryLimit: 1
failedJobsHistoryLimit: 3
# A job may have `resources` of its own.
# No CPU limit: throttling would be measured as delay.
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {memory: 256Mi}
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
priorityClassName: ""
# With Default, pods use the node's resolver, and so reach Git and webhooks while the cluster's DNS is down.
# If this is empty, that is used unless a host in these values looks like a Service. Set ClusterFirst for names
# that only the cluster's DNS knows.
dnsPolicy: ""
env: [] # Extra variables.
