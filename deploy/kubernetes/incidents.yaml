apiVersion: apps/v1
kind: Deployment
metadata: { name: flowsieve-incidents }
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: flowsieve, app.kubernetes.io/component: incidents }
  template:
    metadata:
      labels: { app.kubernetes.io/name: flowsieve, app.kubernetes.io/component: incidents }
    spec:
      containers:
        - name: flowsieve
          args: [incidents]
          resources:
            requests: { cpu: 250m, memory: 384Mi }
            limits: { memory: 1Gi }
