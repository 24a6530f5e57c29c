apiVersion: apps/v1
kind: Deployment
metadata: { name: flowsieve-incidents }
spec:
  template:
    spec:
      containers:
        - name: flowsieve
          image: flowsieve-console
          env:
            - name: FLOWSIEVE_STORE
              valueFrom: { secretKeyRef: { name: flowsieve-store, key: url } }
            - name: FLOWSIEVE_NOTIFY
              valueFrom: { secretKeyRef: { name: flowsieve-notify, key: urls, optional: true } }
