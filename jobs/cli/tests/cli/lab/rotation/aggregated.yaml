# An aggregated API: HAProxy, which serves only clients of the front-proxy CAs that the API servers publish.
# One pod reloads them when they change, as most such servers do, and the other reads them once.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Namespace, metadata: {name: aggregated}}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: aggregated, namespace: kube-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
    subjects: [{kind: ServiceAccount, name: default, namespace: aggregated}]
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: server, namespace: aggregated}
    data:
      haproxy.cfg: |
        global
          maxconn 100
        frontend api
          mode http
          timeout client 5s
          bind :8443 ssl crt /tls/pair.pem verify required ca-file /tmp/cas.pem no-tls-tickets
          http-request return status 404 unless { path /apis/lab.example.com/v1 }
          http-request return status 200 content-type application/json file /server/resources.json
      resources.json: '{"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": "lab.example.com/v1", "resources": [{"name": "things", "kind": "Thing", "namespaced": false, "verbs": ["get"]}]}'
      serve: |
        while :; do
          cas=$(kubectl -n kube-system get configmap extension-apiserver-authentication -o 'jsonpath={.data.requestheader-client-ca-file}')
          if [ -n "$cas" ] && [ "$cas" != "$served" ]; then
            served=$cas && echo "$cas" >/tmp/cas.pem
            haproxy -D -f /server/haproxy.cfg -p /tmp/pid -sf $(cat /tmp/pid)
          fi
          [ -z "$served" ] || [ "$1" = reloads ] || sleep 99999
          sleep 3
        done
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: reloads, namespace: aggregated}
    spec:
      selector: {matchLabels: {copy: reloads}}
      template:
        metadata: {labels: {app: server, copy: reloads}}
        spec:
          <<: &pod
            nodeSelector: {kubernetes.io/hostname: w1}
            terminationGracePeriodSeconds: 0
            volumes: [{name: server, configMap: {name: server}}, {name: tls, secret: {secretName: tls}}]
          containers:
            - <<: &container
                name: main
                image: lab.invalid/aggregated:dev
                readinessProbe: {tcpSocket: {port: 8443}, periodSeconds: 2}
                volumeMounts: [{name: server, mountPath: /server}, {name: tls, mountPath: /tls}]
              command: [sh, /server/serve, reloads]
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: reads-once, namespace: aggregated}
    spec:
      selector: {matchLabels: {copy: reads-once}}
      template:
        metadata: {labels: {app: server, copy: reads-once}}
        spec:
          <<: *pod
          containers: [{<<: *container, command: [sh, /server/serve]}]
  - apiVersion: v1
    kind: Service
    metadata: {name: server, namespace: aggregated}
    spec: {selector: {app: server}, ports: [{name: https, port: 443, targetPort: 8443}]}
  - apiVersion: apiregistration.k8s.io/v1
    kind: APIService
    metadata: {name: v1.lab.example.com}
    spec: {group: lab.example.com, version: v1, groupPriorityMinimum: 100, versionPriority: 100, insecureSkipTLSVerify: true, service: {namespace: aggregated, name: server}}
