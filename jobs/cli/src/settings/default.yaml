# keelwatch's settings. A flag beats a KEELWATCH_* variable, which beats this file.
# Keys that are set show their default. Keys that are commented out show an example.

output: table                       # table, json, markdown, junit, sarif or prometheus
# failOn: unknown                   # fail, warn, unknown, new or never; by default, audits use fail
# baseline: main.json               # what is not new; by default, the accepted baseline
logFormat: text                     # text or json
logLevel: info                      # error, warn, info or debug

# kubeconfig: /etc/keelwatch/kubeconfig
# context: prod
# namespace: keelwatch              # where keelwatch keeps its own objects
# nodeSelector: pool=workers        # audit only these nodes
# cluster: prod                     # the folder in the results repo; by default, from the context
# image: registry.example.com/platform/keelwatch:0.2.0

results: keelwatch-results          # a path, or an HTTPS or SSH URL
# branch: audits                    # by default, the repo's default branch
# alsoResults: [us.git]             # more repos for report, diff and query to read
noStore: false
# parkIn: keelwatch-parked          # the ConfigMap that holds results while Git is down
# changesIn: keelwatch-changes      # the ConfigMap in which pipelines record their deploys

git:
  timeout: 2m
  # tokenFile: /etc/keelwatch/token # or set KEELWATCH_GIT_TOKEN
  # user: x-access-token
  # sshKey: /etc/keelwatch/id_ed25519
  # knownHosts: /etc/keelwatch/known_hosts
  # caFile: /etc/keelwatch/ca.crt

githubApp:                          # in place of tokens, for Git and the forge
  # id: "123456"
  # keyFile: /etc/keelwatch/app.pem # or set KEELWATCH_GITHUB_APP_KEY
  # apiUrl: https://github.example.com/api/v3   # by default, from the results repo's URL

check:
  # environments: [staging, prod]   # by default, all
  # render: ./render.sh {environment}           # by default, the manifests are found
  # excludePaths: [examples]

{{audits}}
agents:
  port: 12990
  # namespace: keelwatch-agents
  # hostNamespace: keelwatch-host   # for pods that need the host's network or files
  # labels: [team=platform]
  # priorityClass: system-node-critical
  # requests: [cpu=50m, memory=32Mi]
  # limits: [cpu=500m]              # for a quota that demands one; throttling slows the probes
  fixedUser: true                   # false where the platform assigns the user, as OpenShift does
  # pullPolicy: IfNotPresent
  # pullSecrets: [registry]
  # startTimeout: 3m                # by default 90s, and 150ms more for each agent
  # tokenFile: /etc/keelwatch/agent-token   # with peers; or set KEELWATCH_AGENT_TOKEN

watch:
  duration: 1h
  # metricsAddress: 127.0.0.1:9090

alerts:
  notifyOn: fail                    # fail, warn or unknown
  # alertmanagerUrl: http://alertmanager.monitoring:9093
  # notifyUrl: https://chat.example.com/hooks/SECRET     # better in KEELWATCH_NOTIFY_URL
  # heartbeatUrl: https://ping.example.com/SECRET        # better in KEELWATCH_HEARTBEAT_URL
  # pushgateway: http://pushgateway.monitoring:9091

report:
  # maxAge: 3h                      # by default, three times a job's usual gap between runs
  # url: https://reports.example.com/keelwatch/

review:
  confirmRuns: 2                    # for a clock or network finding to open or close the pull request

forge:
  # kind: gitea                     # github, gitlab or gitea
  # apiUrl: https://git.example.com/api/v1
  # repo: platform/keelwatch-results
  # tokenFile: /etc/keelwatch/forge-token   # or set KEELWATCH_FORGE_TOKEN
  # user: keelwatch-bot             # by default, the forge is asked
  # caFile: /etc/keelwatch/ca.crt
  timeout: 5m

prune:
  keepAll: 7d
  keepDaily: 90d                    # and one run a week after that

# waivers:
#   - code: clock.node-skew         # * and ? are wildcards here, and in subject and cluster
#     subject: node/lab-*
#     reason: The lab pool has no NTP until its firewall is replaced
#     expires: 2027-01-31           # the last day on which it holds, in UTC
#     cluster: staging              # by default, all
