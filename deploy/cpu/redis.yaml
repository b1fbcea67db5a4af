# Persistence is off: the data is disposable, and a snapshot would retain queued images.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
  labels: {app: redis}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: redis}
  template:
    metadata:
      labels: {app: redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8
          command:
            - sh
            - -euc
            - |
              password=$(cat /var/lib/segsearch/secrets/segsearch_redis_password)
              exec redis-server --bind 0.0.0.0 --port 6379 --save '' --requirepass "$password"
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /var/lib/segsearch/secrets, readOnly: true}
      volumes:
        - name: secrets
          secret:
            secretName: segsearch
            items:
              - {key: segsearch_redis_password, path: segsearch_redis_password}
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app: redis}
  ports:
    - {name: redis, port: 6379}
