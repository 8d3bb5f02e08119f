mesh:                               # clock.linkerdNamespace and certs.at apply here too
  # linkerdVersion: "2.19"          # by default, as linkerd-config says
  # linkerdCni: true                # by default, as linkerd-config says
  # policies: [unmeshed-monitoring, skip-outbound-443]
