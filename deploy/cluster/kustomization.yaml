# ../cpu with the sub-nodes in Redis Cluster. See docs/cluster.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: segsearch

resources:
  - ../cpu
  - nodes.yaml
  - join.yaml
  - network.yaml

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - SEGSEARCH_CLUSTER_URL=redis://cluster:6379
