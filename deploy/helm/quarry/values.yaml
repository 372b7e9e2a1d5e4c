# See docs/deploy.md.

image:
  # Required. Built from deploy/Dockerfile.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# An existing Secret with the files of `quarry certify`. By default, RELEASE-secrets.
secret: ""

hub:
  # An existing Secret with the key HF_TOKEN. Only the coordinator gets it.
  secret: ""

# By name, each as keys or as the text of a file: --set-file watches.nightly=recipes/nightly.yaml
watches: {}

s3:
  # s3://BUCKET/PREFIX. Without it, blobs stay on the coordinator's volume.
  url: ""
  endpoint: ""
  region: ""
  # An existing Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secret: ""

service:
  type: ClusterIP
  port: 7463
  annotations: {}

coordinator:
  # For the ledger, Hub downloads and, without S3, the store.
  volume:
    size: 500Gi
    storageClass: ""
  # Leave room on the volume for the source models.
  storeLimit: 300GB
  resources:
    requests: {cpu: "2", memory: 2Gi}
    limits: {memory: 4Gi}
  extraArgs: []
  extraEnv: []
  nodeSelector: {}
  tolerations: []
  affinity: {}

# What every pool starts from. A pool may override any of it.
workers:
  enabled: true
  device: cpu
  # Not used with autoscaling.
  replicas: 1
  # Also the pod's request for CPUs, unless `resources` has one.
  threads: 8
  # Seconds in which a stopping worker saves its job.
  drain: 25
  cache:
    limit: 50GB
    # Also holds the files of the running job. Kubernetes evicts a pod that outgrows it.
    volumeSize: 100Gi
  # A worker takes the jobs that fit its memory limit.
  resources:
    requests: {memory: 16Gi}
    limits: {memory: 16Gi}
  minReplicas: 0
  maxReplicas: 8
  extraArgs: []
  extraEnv: []
  nodeSelector: {}
  tolerations: []
  affinity: {}

# One Deployment for each. Add more under any name.
pools:
  cpu: {}
  # Needs an image built for CUDA. Each pod has one GPU, and sees it as number 0.
  gpu:
    enabled: false
    device: cuda:0
    resources:
      limits: {nvidia.com/gpu: 1}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs KEDA, and a Prometheus that scrapes the coordinator.
autoscaling:
  enabled: false
  # Its URL.
  prometheus: ""
  # Seconds for which the queue must stay short before workers are stopped.
  cooldown: 300
