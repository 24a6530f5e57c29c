# kubectl apply -k deploy/kubernetes-no-model: behavior detection alone, which needs no bundle and no volume.
# Set the image and the brokers in ../kubernetes/kustomization.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../kubernetes]

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: flowsieve-detector }
      spec:
        template:
          spec:
            containers:
              - name: flowsieve
                args: [detect]
                volumeMounts:
                  - { mountPath: /models, $patch: delete }
            volumes:
              - { name: models, $patch: delete }
  - patch: |
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: { name: flowsieve-models }
      $patch: delete
