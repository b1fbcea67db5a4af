# scaling.yaml sets the number of replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  labels: {app: worker}
spec:
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      containers:
        - name: segsearch
          command: [segsearch, worker, --host, 0.0.0.0, --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # siglip2-base uses 1 GB of memory, 2.8 GB while it first builds its graphs, and 1.9 GB of cache.
            requests: {cpu: "2", memory: 2Gi, ephemeral-storage: 3Gi}
            limits: {memory: 4Gi}
          # A worker listens after it has downloaded and loaded the model. Allow 30 minutes.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          # Only /readyz detects a stuck batch or a failed model. Five minutes tolerates a Redis restart.
          livenessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
            failureThreshold: 30
