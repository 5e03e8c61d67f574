apiVersion: batch/v1
kind: Job
metadata:
  name: gradsum-worker
spec:
  completions: 4 # worker machines
  parallelism: 1 # follows completions
  completionMode: Indexed
  # A failed pod's replacement joins the others. If all fail, they resume from the checkpoint.
  backoffLimitPerIndex: 6
  # A replacement that is still waiting when the others finish would wait in vain.
  successPolicy:
    rules: [{succeededCount: 1}]
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - {action: Ignore, onExitCodes: {operator: In, values: [143]}} # this pod was evicted
      - action: Ignore # or its node was lost
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - {action: FailJob, onExitCodes: {operator: In, values: [2]}} # a bad option or variable
  # The servers go with this Job, and so do its pods' logs.
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {app.kubernetes.io/name: gradsum, app.kubernetes.io/component: worker}
    spec:
      subdomain: gradsum
      restartPolicy: Never
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      enableServiceLinks: false # the Service would add GRADSUM_* variables
      containers:
        - name: worker
          image: gradsum-worker
          # When another pod is evicted, a command that is not elastic saves, exits with 143 and
          # starts again here.
          # Kubernetes would delay a new pod for longer each time, even if it ignored the status.
          command:
            - sh
            - -c
            - |
              trap 'kill $!; wait; exit 143' TERM
              while true; do
                  gradsum-worker "$@" & wait $!
                  status=$?
                  [ $status = 143 ] || exit $status
                  sleep 1 & wait $!
              done
            - worker
          args: [gradsum-bert, train, --data, /data/corpus, --output, /data/model, --resume,
                 --model, base, --steps, "100000"]
          ports:
            - {name: scheduler, containerPort: 9000}
            - {name: deputy, containerPort: 9001}
          envFrom:
            - configMapRef: {name: gradsum}
          env:
            - name: DMLC_WORKER_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: GRADSUM_LINK # pods on one node share its NIC
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            limits: {nvidia.com/gpu: 8, rdma/hca_shared_devices_a: 1}
          securityContext:
            capabilities: {add: [IPC_LOCK]} # RDMA pins memory
          volumeMounts:
            - {name: secret, mountPath: /run/gradsum, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm} # for NCCL
      volumes:
        - {name: secret, secret: {secretName: gradsum}}
        - {name: data, persistentVolumeClaim: {claimName: gradsum-data}}
        - {name: shm, emptyDir: {medium: Memory}}
