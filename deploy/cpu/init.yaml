# A Job is immutable, so ttlSecondsAfterFinished deletes it before the next upgrade.
apiVersion: batch/v1
kind: Job
metadata:
  name: init
spec:
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {app: init}
    spec:
      restartPolicy: OnFailure
      containers:
        - name: segsearch
          command: [segsearch, init, --locked] # --locked keeps the API key out of the logs.
          resources:
            requests: {cpu: 100m, memory: 256Mi}
