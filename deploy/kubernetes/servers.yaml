apiVersion: batch/v1
kind: Job
metadata:
  name: gradsum-server
spec:
  completions: 2 # spare machines; may be 0
  parallelism: 1 # follows completions
  completionMode: Indexed
  backoffLimit: 1000000
  template:
    metadata:
      labels: {app.kubernetes.io/name: gradsum, app.kubernetes.io/component: server}
    spec:
      restartPolicy: Never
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
          command: [sh, -c]
          # A run serves one attempt, and also ends well when the workers stop to be replaced.
          args:
            - |
              trap 'kill $!; wait; exit 143' TERM
              while true; do gradsum-server & wait $!; sleep 2; done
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
