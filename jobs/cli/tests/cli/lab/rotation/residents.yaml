# Awkward workloads that live on the lab during a rotation. residents.rs adds the static pod and the Secret.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Namespace, metadata: {name: residents}}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: reads-once, namespace: residents}
    spec:
      selector: {matchLabels: {app: reads-once}}
      template:
        metadata: {labels: {app: reads-once}}
        spec:
          <<: &pod {nodeSelector: {kubernetes.io/hostname: w1}, terminationGracePeriodSeconds: 0}
          containers:
            - name: main
              image: &image lab.invalid/kubectl:dev
              command: [sh, -c, "cat /var/run/secrets/kubernetes.io/serviceaccount/ca.crt >/tmp/ca.crt; sleep 99999"]
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: managed, namespace: residents}
    spec:
      selector: {matchLabels: {app: managed}}
      template:
        metadata: {labels: {app: managed}}
        spec:
          <<: *pod
          # The operator reverts a rollout before its new pod is ready.
          containers: [{name: main, image: *image, command: [sleep, "99999"], readinessProbe: {exec: {command: [ls]}, initialDelaySeconds: 3, periodSeconds: 4}}]
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: operator, namespace: residents}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}
    subjects: [{kind: ServiceAccount, name: default, namespace: residents}]
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: operator, namespace: residents}
    spec:
      selector: {matchLabels: {app: operator}}
      template:
        metadata: {labels: {app: operator}}
        spec:
          <<: *pod
          containers:
            - name: main
              image: *image
              command:
                - sh
                - -c
                - |
                  while sleep 1; do
                    kubectl get deployment managed --watch -o 'jsonpath={.spec.template.metadata.annotations}{"\n"}' | while read -r found; do
                      [ -z "$found" ] || kubectl patch deployment managed -p '{"spec": {"template": {"metadata": {"annotations": null}}}}'
                    done
                  done
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: vault, namespace: residents}
    spec:
      selector: {matchLabels: {app: vault}}
      updateStrategy: {type: OnDelete}
      template:
        metadata: {labels: {app: vault}}
        spec: &sleeps
          <<: *pod
          containers: [{name: main, image: *image, command: [sleep, "99999"]}]
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: db, namespace: residents}
    spec:
      replicas: 2
      selector: {matchLabels: {app: db}}
      template: {metadata: {labels: {app: db}}, spec: *sleeps}
  - apiVersion: policy/v1
    kind: PodDisruptionBudget
    metadata: {name: db, namespace: residents}
    spec: {minAvailable: 1, selector: {matchLabels: {app: db}}}
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: report, namespace: residents}
    spec:
      schedule: "* * * * *"
      jobTemplate:
        spec:
          backoffLimit: 0
          template:
            spec:
              <<: *pod
              restartPolicy: Never
              containers:
                - name: main
                  image: *image
                  # It fails if the API server's certificate changes to a CA that it did not have at its start.
                  command:
                    - sh
                    - -c
                    - |
                      cd /var/run/secrets/kubernetes.io/serviceaccount && cat ca.crt >/tmp/ca.crt && sleep JOB_SECONDS &&
                        kubectl --server https://10.96.0.1 --certificate-authority /tmp/ca.crt --token "$(cat token)" get --raw /api
