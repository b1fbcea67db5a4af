# Creates the cluster once. Later runs repeat node discovery, in case every address has changed.
apiVersion: batch/v1
kind: Job
metadata:
  name: cluster-join
spec:
  ttlSecondsAfterFinished: 60
  template:
    metadata:
      labels: {app: cluster-join}
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8
          env:
            - name: NODES
              value: >-
                cluster-0.cluster:6379 cluster-1.cluster:6379 cluster-2.cluster:6379
                cluster-3.cluster:6379 cluster-4.cluster:6379 cluster-5.cluster:6379
          command:
            - sh
            - -euc
            - |
              export REDISCLI_AUTH=$(cat /var/lib/segsearch/secrets/segsearch_redis_password)
              first=redis://${NODES%% *}
              for node in $NODES; do
                until redis-cli -e -u redis://$node ping; do sleep 1; done
              done
              if redis-cli -u $first cluster info | grep -q 'cluster_slots_assigned:0'; then
                exec redis-cli --cluster create $NODES --cluster-replicas 1 --cluster-yes
              fi
              for node in $NODES; do
                address=$(getent ahostsv4 ${node%:*} | head -n 1 | cut -d ' ' -f 1)
                redis-cli -e -u $first cluster meet $address ${node#*:}
              done
          resources:
            requests: {cpu: 100m, memory: 64Mi}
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
