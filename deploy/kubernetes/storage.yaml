apiVersion: v1
kind: Namespace
metadata:
  name: flowsieve
  labels: { pod-security.kubernetes.io/enforce: restricted }
---
# Put a bundle in the directory `live`. Running detectors reload each new one.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: flowsieve-models }
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 1Gi }
