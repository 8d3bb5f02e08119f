apiVersion: v2
name: keelwatch-mesh
description: The steps between the upstream charts of a Linkerd install. helmfile.yaml makes a release of each
type: application
version: 0.2.0
appVersion: 0.2.0
