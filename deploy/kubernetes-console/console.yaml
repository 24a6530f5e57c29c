apiVersion: apps/v1
kind: Deployment
metadata: { name: flowsieve-console }
spec:
  replicas: 1 # a session is valid only in the process that signed it
  selector:
    matchLabels: &labels { app.kubernetes.io/name: flowsieve, app.kubernetes.io/component: console }
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # the Service below would set FLOWSIEVE_CONSOLE_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: flowsieve
          image: flowsieve-console
          args: [console, --listen, "0.0.0.0:8080"] # behind an Ingress, add --allow-host and its name
          env:
            - name: FLOWSIEVE_STORE
              valueFrom: { secretKeyRef: { name: flowsieve-store, key: url } }
            - name: FLOWSIEVE_CONSOLE_PASSWORD
              valueFrom: { secretKeyRef: { name: flowsieve-console, key: password } }
            - name: FLOWSIEVE_CONSOLE_TOKEN
              valueFrom: { secretKeyRef: { name: flowsieve-console, key: token, optional: true } }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
          ports:
            - { name: http, containerPort: 8080 }
          startupProbe: # it listens once the store is migrated
            tcpSocket: { port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          livenessProbe: # not /health, which fails while PostgreSQL is down, and a restart does not fix that
            tcpSocket: { port: http }
            periodSeconds: 30
      volumes:
        - { name: tmp, emptyDir: { sizeLimit: 64Mi } }
---
apiVersion: v1
kind: Service
metadata: { name: flowsieve-console }
spec:
  selector: { app.kubernetes.io/name: flowsieve, app.kubernetes.io/component: console }
  ports:
    - { name: http, port: 8080, targetPort: http }
