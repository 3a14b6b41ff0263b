apiVersion: apps/v1
kind: Deployment
metadata:
  name: riprap
  labels:
    app.kubernetes.io/name: riprap
spec:
  replicas: 3
  # Pods are replaced one at a time, and each old pod stops accepting clients before the next is replaced.
  minReadySeconds: 10
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: riprap
  template:
    metadata:
      labels:
        app.kubernetes.io/name: riprap
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9930"
    spec:
      # Longer than runtime.shutdown_delay plus runtime.shutdown_timeout.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: riprap
      containers:
        - name: riprap
          image: riprap
          args: [run, --config, /etc/riprap/proxy.toml]
          ports:
            - name: postgres
              containerPort: 6432
            - name: amqp
              containerPort: 5673
            - name: admin
              containerPort: 9930
          # Neither probe fails when a server is down, because that is when clients need riprap.
          readinessProbe:
            httpGet:
              path: /readyz
              port: admin
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet:
              path: /healthz
              port: admin
            timeoutSeconds: 5
          # No CPU limit: throttling would delay every statement of every client.
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Whole directories are mounted, because a file mounted with subPath is never updated, so it cannot be reloaded.
          volumeMounts:
            - name: settings
              mountPath: /etc/riprap
              readOnly: true
            - name: tls
              mountPath: /etc/riprap-tls
              readOnly: true
            - name: admin
              mountPath: /etc/riprap-admin
              readOnly: true
            # A replay keeps copies there of the messages that a full queue may drop.
            - name: temporary
              mountPath: /tmp
      volumes:
        - name: temporary
          emptyDir: {}
        - name: settings
          configMap:
            name: riprap
        - name: tls
          secret:
            secretName: riprap-tls
        - name: admin
          secret:
            secretName: riprap-admin
