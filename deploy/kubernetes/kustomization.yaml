# kubectl apply -k deploy/kubernetes. Set the image and the brokers here. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: flowsieve

images:
  - { name: flowsieve, newName: registry.example.com/flowsieve, newTag: 0.1.0 }

configMapGenerator:
  - name: flowsieve
    literals:
      - FLOWSIEVE_BOOTSTRAP=kafka.kafka.svc:9092

resources: [storage.yaml, detector.yaml, incidents.yaml, scaling.yaml]

patches:
  - { path: pod.patch.yaml, target: { kind: Deployment } }

replacements:
  - source: { kind: ConfigMap, fieldPath: data.FLOWSIEVE_BOOTSTRAP }
    targets:
      - { select: { kind: ScaledObject }, fieldPaths: [spec.triggers.0.metadata.bootstrapServers] }
