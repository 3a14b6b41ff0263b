apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: riprap
  labels:
    app.kubernetes.io/name: riprap
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: riprap
