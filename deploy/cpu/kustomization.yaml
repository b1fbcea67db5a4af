# Create the Secret, then run `kubectl apply -k deploy/cpu`. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: segsearch

resources:
  - namespace.yaml
  - postgres.yaml
  - redis.yaml
  - init.yaml
  - gateway.yaml
  - search.yaml
  - worker.yaml
  - scaling.yaml
  - network.yaml

images:
  - name: segsearch
    newName: segsearch # Prefix with your registry.
    newTag: cpu

configMapGenerator:
  - name: settings
    literals:
      - SEGSEARCH_MODEL=
      - SEGSEARCH_CORS_ORIGINS=
      - SEGSEARCH_DATABASE_URL=postgresql://segsearch@postgres:5432/segsearch
      - SEGSEARCH_REDIS_URL=redis://redis:6379
      - SEGSEARCH_SEARCH_URL=http://search:8000
      - SEGSEARCH_SECRETS=/var/lib/segsearch/secrets
      - SEGSEARCH_DATA=/var/lib/segsearch/index

patches:
  - path: pod.patch.yaml
    target: {kind: Deployment, labelSelector: "app in (gateway, search, worker)"}
  - path: pod.patch.yaml
    target: {kind: Job}
