name: export
image: tools
stages:
  - {name: retried, withItems: [a, b], parallelism: 1, run: [retried, "{{item}}"], retries: 2}
  - {name: check, until: [check], timeout: 5s}
  - {name: nodes, withNodes: pool=x, run: [on-node, "{{item}}"]}
  - {name: list, run: [list], serviceAccount: lister}
  - {name: each, withParam: list, run: [each, "{{item.host}}"]}
  - {name: report, always: true, run: [report]}
