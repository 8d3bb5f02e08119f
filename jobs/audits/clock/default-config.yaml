clock:
  quick: false                      # one list, about ±0.5 s
  agents: false                     # also measure with agents; needs image
  warnSkew: 1s
  maxSkew: 10s
  # ntp: ntp.example.com            # an outside reference
  watchTime: 22s
  reportInterval: 5m                # the kubelets' nodeStatusReportFrequency
  linkerdNamespace: linkerd
