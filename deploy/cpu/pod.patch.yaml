# Settings common to all segsearch pods.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: segsearch
          image: segsearch
          envFrom:
            - configMapRef: {name: settings}
          env:
            # A pod detects all of its node's cores, regardless of its CPU request.
            - name: SEGSEARCH_CORES
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /var/lib/segsearch/secrets, readOnly: true}
            - {name: scratch, mountPath: /var/lib/segsearch/index, subPath: index}
            - {name: scratch, mountPath: /var/cache/segsearch, subPath: models}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - name: secrets
          secret: {secretName: segsearch}
        - name: scratch
          emptyDir: {}
