# docs/deploying.md says how to make the image and the two secrets, riprap-tls and riprap-admin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - configmap.yaml
  - deployment.yaml
  - disruption-budget.yaml
  - services.yaml
images:
  # Where you pushed the image.
  - name: riprap
    newName: riprap
    newTag: 0.1.0
