# What workers and servers share.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gradsum
data:
  DMLC_NUM_WORKER: "1" # both counts come from the other files
  DMLC_NUM_SERVER: "0"
  # The job goes on while so many workers remain. Delete this line if the command is not elastic.
  GRADSUM_MIN_WORKERS: "1"
  # Inside worker 0 the scheduler outlasts every worker, in whatever order the pods are stopped.
  # When that pod is lost another worker takes over, and its replacement sends newcomers there.
  GRADSUM_HOST_SCHEDULER: "1"
  DMLC_PS_ROOT_URI: gradsum-worker-0.gradsum
  DMLC_PS_ROOT_PORT: "9000"
  GRADSUM_DEPUTY_PORT: "9001"
  DMLC_ENABLE_RDMA: "1"
  # Any pod may be a replacement, so `gradsum-bert train --overwrite` must delete no checkpoint.
  GRADSUM_RESTART_COUNT: "1"
  GRADSUM_SECRET_FILE: /run/gradsum/secret
---
# Gives each worker's pod its name in DNS.
apiVersion: v1
kind: Service
metadata:
  name: gradsum
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: gradsum, app.kubernetes.io/component: worker}
  ports:
    - {name: scheduler, port: 9000}
    - {name: deputy, port: 9001}
---
# The job's pods reach each other, also in a namespace that denies ingress, and no other pod does.
# It names no ports, since the data connections and NCCL take free ones.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gradsum
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gradsum}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: gradsum}
