# kubectl apply -k deploy/kubernetes-console: adds the console, and a store in your PostgreSQL server.
# Set the console's image here, and the rest in ../kubernetes/kustomization.yaml. docs/deployment.md lists the secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: flowsieve

images:
  - { name: flowsieve-console, newName: registry.example.com/flowsieve-console, newTag: 0.1.0 }

resources:
  - ../kubernetes # or ../kubernetes-no-model
  - console.yaml

patches:
  - path: incidents.patch.yaml
