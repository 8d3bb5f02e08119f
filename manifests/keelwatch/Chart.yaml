apiVersion: v2
name: keelwatch
description: Scheduled audits of a cluster's foundations, with the results in Git
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
