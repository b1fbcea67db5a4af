# Requires KEDA. A stream's length counts both queued and running jobs.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker
  # A worker's start-up exceeds the request timeout, so do not scale to zero.
  minReplicaCount: 1
  maxReplicaCount: 8
  # With a consumerGroup, the scaler would count only the jobs already delivered to workers.
  triggers:
    - type: redis-streams
      metadata:
        address: redis.segsearch.svc:6379
        stream: segsearch:jobs:urgent
        streamLength: "2"
      authenticationRef:
        name: redis
    - type: redis-streams
      metadata:
        address: redis.segsearch.svc:6379
        stream: segsearch:jobs:bulk
        streamLength: "4"
      authenticationRef:
        name: redis
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: redis
spec:
  secretTargetRef:
    - {parameter: password, name: segsearch, key: segsearch_redis_password}
