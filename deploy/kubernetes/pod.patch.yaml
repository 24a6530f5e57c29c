# What every pod has.
apiVersion: apps/v1
kind: Deployment
metadata: { name: any }
spec:
  template:
    metadata:
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named flowsieve-kafka would set FLOWSIEVE_KAFKA_*, which are read as settings
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers: # not a Job, since a service that got there first would create the topics without a size limit
        - name: topics
          image: flowsieve
          args: [topics]
          envFrom: &settings
            - configMapRef: { name: flowsieve }
            - secretRef: { name: flowsieve-kafka, optional: true }
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 50m, memory: 64Mi }
            limits: { memory: 256Mi }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      containers:
        - name: flowsieve
          image: flowsieve
          envFrom: *settings
          env:
            - { name: FLOWSIEVE_METRICS, value: "0.0.0.0:9464" }
          securityContext: *confined
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
          ports:
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /health, port: metrics }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 5
          livenessProbe: # a long timeout, since the check also fails while Kafka is unreachable, which a restart does not fix
            httpGet: { path: /health, port: metrics }
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 10
      volumes:
        - { name: tmp, emptyDir: { sizeLimit: 64Mi } }
