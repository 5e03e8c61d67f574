# Copy this folder, edit it, and run its `submit`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml, workers.yaml, servers.yaml]

images:
  - {name: gradsum-worker, newName: registry.example.com/gradsum-worker, newTag: latest}
  - {name: gradsum-server, newName: registry.example.com/gradsum-server, newTag: latest}

# The workers' `completions` and the servers' `replicas` are the only counts to edit.
replacements:
  - source: {kind: Job, name: gradsum-worker, fieldPath: spec.completions}
    targets:
      - {select: {kind: Job, name: gradsum-worker}, fieldPaths: [spec.parallelism]}
      - {select: {kind: ConfigMap}, fieldPaths: [data.DMLC_NUM_WORKER]}
  - source: {kind: Deployment, name: gradsum-server, fieldPath: spec.replicas}
    targets:
      - {select: {kind: ConfigMap}, fieldPaths: [data.DMLC_NUM_SERVER]}
