# Two workers: with the default shard_by, one is active and one stands by. Create the secret first:
#   kubectl create secret generic streamens --from-literal=STREAMENS_HTTP_TOKEN=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamens
data:
  config.toml: |
    [source]
    kind = "kafka"
    bootstrap = "kafka:9092"
    topics = ["events", "labels"]
    group = "streamens"

    [sink]
    kind = "kafka"
    topic = "predictions"

    [state]
    path = "/var/lib/streamens/state"

    [http]
    listen = "0.0.0.0:9464"
---
# Every worker must reach the snapshots. With an s3:// state path, leave this volume out.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: streamens
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: streamens
spec:
  replicas: 2
  selector:
    matchLabels: {app: streamens}
  template:
    metadata:
      labels: {app: streamens}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: streamens
          image: streamens:0.2.0
          envFrom:
            - secretRef: {name: streamens}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            # Longer than [state] give_up_after, after which a failing worker exits by itself, so
            # that StreamensNotReady can fire and a worker keeps its reduced commit size.
            failureThreshold: 36
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/streamens, readOnly: true}
            - {name: state, mountPath: /var/lib/streamens}
      volumes:
        - name: config
          configMap: {name: streamens}
        - name: state
          persistentVolumeClaim: {claimName: streamens}
---
# Headless, so that callers can tell workers apart: only a shard's owner answers /predict for it.
apiVersion: v1
kind: Service
metadata:
  name: streamens
  labels: {app: streamens}
spec:
  clusterIP: None
  selector: {app: streamens}
  ports:
    - {name: http, port: 9464, targetPort: http}
