# Three primaries with a replica each. docs/cluster.md gives the memory that a collection needs.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cluster
  labels: {app: cluster}
spec:
  replicas: 6
  serviceName: cluster
  podManagementPolicy: Parallel
  # In a rolling update, a restarted node can resynchronise before the next one stops.
  minReadySeconds: 60
  selector:
    matchLabels: {app: cluster}
  template:
    metadata:
      labels: {app: cluster}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: cluster}
      containers:
        - name: redis
          image: redis:8
          command:
            - sh
            - -euc
            - |
              password=$(cat /var/lib/segsearch/secrets/segsearch_redis_password)
              exec redis-server --bind 0.0.0.0 --port 6379 --save '' --appendonly yes \
                --requirepass "$password" --masterauth "$password" \
                --cluster-enabled yes --cluster-node-timeout 5000 --cluster-require-full-coverage no "$@"
            - sh
          ports:
            - {name: redis, containerPort: 6379}
            - {name: bus, containerPort: 16379}
          resources:
            requests: {cpu: "1", memory: 16Gi}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /var/lib/segsearch/secrets, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: secrets
          secret:
            secretName: segsearch
            items:
              - {key: segsearch_redis_password, path: segsearch_redis_password}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: cluster
spec:
  clusterIP: None
  selector: {app: cluster}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cluster
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: cluster}
