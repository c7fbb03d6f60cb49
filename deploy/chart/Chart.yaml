apiVersion: v2
name: casfs
description: Runs casfs on every node as containerd's snapshotter, so that pods start before their images have arrived
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
