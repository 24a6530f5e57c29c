apiVersion: apps/v1
kind: Deployment
metadata: { name: flowsieve-detector }
spec: # no `replicas`: scaling.yaml sets it
  selector:
    matchLabels: { app.kubernetes.io/name: flowsieve, app.kubernetes.io/component: detector }
  template:
    metadata:
      labels: { app.kubernetes.io/name: flowsieve, app.kubernetes.io/component: detector }
    spec:
      containers:
        - name: flowsieve
          args: [detect, /models/live]
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 1536Mi } # one replica that holds every shard at the default limits
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
      volumes:
        - { name: models, persistentVolumeClaim: { claimName: flowsieve-models, readOnly: true } }
