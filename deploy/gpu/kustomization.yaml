# ../cpu with each worker on an NVIDIA GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cpu

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: worker
        namespace: segsearch
      spec:
        # Stop an old worker first, because its replacement may need its GPU.
        strategy:
          rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: segsearch
                image: segsearch:gpu # Prefix with your registry.
                env:
                  - {name: SEGSEARCH_DEVICE, value: cuda}
                resources:
                  requests: {cpu: "4", memory: 4Gi}
                  limits: {memory: 16Gi, nvidia.com/gpu: 1}
  # A GPU worker runs whole batches, so it scales at longer queue lengths.
  - target: {kind: ScaledObject}
    patch: |
      - {op: replace, path: /spec/triggers/0/metadata/streamLength, value: "16"}
      - {op: replace, path: /spec/triggers/1/metadata/streamLength, value: "64"}
