apiVersion: apps/v1
kind: Deployment
metadata:
  name: gradsum-server
spec:
  replicas: 2 # spare machines; may be 0
  selector:
    matchLabels: {app.kubernetes.io/name: gradsum, app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gradsum, app.kubernetes.io/component: server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # the Service would add GRADSUM_* variables
      # A server adds speed only if it has a link to itself.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: gradsum}
      containers:
        - name: server
          image: gradsum-server
          command: [gradsum-server]
          args: [--persist]
          envFrom:
            - configMapRef: {name: gradsum}
          env:
            - name: GRADSUM_LINK
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            requests: {cpu: 4, memory: 4Gi}
            limits: {rdma/hca_shared_devices_a: 1}
          securityContext:
            capabilities: {add: [IPC_LOCK]} # RDMA pins memory
          volumeMounts:
            - {name: secret, mountPath: /run/gradsum, readOnly: true}
      volumes:
        - {name: secret, secret: {secretName: gradsum}}
