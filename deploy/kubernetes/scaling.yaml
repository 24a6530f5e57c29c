# Needs KEDA. It asks Kafka for the group's lag, so it works while the detectors are too busy or down.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: { name: flowsieve-detector }
spec:
  scaleTargetRef: { name: flowsieve-detector }
  minReplicaCount: 1
  maxReplicaCount: 6 # the partitions of the flows topic
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: { stabilizationWindowSeconds: 600 } # each change is a rebalance
  triggers:
    - type: kafka
      metadata:
        bootstrapServers: set-by-kustomization
        topic: flowsieve.flows # without it, the lag of the internal topics would count too
        consumerGroup: flowsieve.detector
        offsetResetPolicy: earliest
        lagThreshold: "200000" # messages per replica; a commit each second leaves a second's flows as lag
