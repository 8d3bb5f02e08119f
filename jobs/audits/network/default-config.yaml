network:
  hostNetwork: true
  ping: true
  udp: true
  allPairs: false                   # even above 300 nodes
  # targets: [https://registry.example.com/v2/#200+401, tcp://db.example.com:5432, dns://example.com]
  # targetCaFile: /etc/keelwatch/ca.crt
  # apiServer: https://api.example.com:6443
  # isolated: [pool=pci]            # nodes that are not meant to reach the others
  # nwpdConfig: agent-config.yaml   # network-problem-detector's jobs, in place of the default ones
  # peers: peers.txt                # plain hosts, in place of a cluster
  duration: 0s                      # one round
  # period: 5s
  scalePeriod: false
  # warmUp: 60s                     # 0s with peers
  probeTimeout: 2s
  maxLatency: 250ms
  nodeConditions: false
