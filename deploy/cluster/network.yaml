apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cluster
spec:
  podSelector:
    matchLabels: {app: cluster}
  ingress:
    # `segsearch reindex` runs on a worker and writes to the cluster.
    - from:
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [search, worker, cluster, cluster-join]}
      ports: [{port: 6379}]
    - from:
        - podSelector:
            matchLabels: {app: cluster}
      ports: [{port: 16379}]
