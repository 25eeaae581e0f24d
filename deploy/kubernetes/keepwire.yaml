# Three nodes on a Redis and a PostgreSQL that you already have. docs/cluster.md explains the settings.
# These manifests have never been applied: the project's tests have no Kubernetes. They do check the
# settings with `keepwire check`, and the probes against a running server.
#
# Build deploy/Dockerfile, put its name at each `image` below, and then
#   kubectl create secret generic keepwire --from-literal KEEPWIRE_REDIS=redis://... \
#     --from-literal KEEPWIRE_DATABASE=postgresql://... --from-literal KEEPWIRE_ADMIN_TOKEN=...
#   kubectl apply -f deploy/kubernetes/
# A pod that is replaced drains. docs/deploying.md shows how to change the image in place, which keeps everyone.

apiVersion: v1
kind: ConfigMap
metadata:
  name: keepwire
data:
  # When its pod ends, a node fails /ready, waits for traffic to turn away, and then sends its clients on one by one.
  KEEPWIRE_DRAIN_DELAY: 10s
  KEEPWIRE_DRAIN_WINDOW: 60s
  KEEPWIRE_STOP_GRACE: 85s
  # Set KEEPWIRE_TRUSTED_PROXIES to your ingress's range, or every client has the ingress's address.
---
# A StatefulSet, so that a pod finds the webhooks that it had not sent yet.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: keepwire
spec:
  serviceName: keepwire-nodes
  replicas: 3
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: { app.kubernetes.io/name: keepwire }
  template:
    metadata:
      labels: { app.kubernetes.io/name: keepwire }
      annotations: { kubectl.kubernetes.io/default-container: keepwire }
    spec:
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: keepwire }
      containers:
        - name: keepwire
          image: keepwire
          env:
            # The volume's root is open to its group, and the server makes this folder its own.
            - { name: KEEPWIRE_DATA_DIR, value: /data/keepwire }
          envFrom:
            - configMapRef: { name: keepwire }
            - secretRef: { name: keepwire }
          ports:
            - { name: public, containerPort: 6001 }
            - { name: console, containerPort: 6002 }
          lifecycle:
            # When the pod ends, the holder has gone by the end of this, and so the server drains.
            preStop: { exec: { command: [sleep, "2"] } }
          startupProbe:
            httpGet: { path: /up, port: public }
            periodSeconds: 2
            failureThreshold: 45
          # Never /ready here: it fails while Redis is away, and a restart would cost every connection.
          livenessProbe:
            httpGet: { path: /up, port: public }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: public }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
        # Not among the initContainers: those outlive the server, which would then hand over to a pod that ends.
        - name: holder
          image: keepwire
          args: [hold]
          env:
            - { name: KEEPWIRE_DATA_DIR, value: /data/keepwire }
          resources:
            requests: { cpu: 10m, memory: 64Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keepwire
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: keepwire }
---
# For the ingress and for back ends.
apiVersion: v1
kind: Service
metadata:
  name: keepwire
spec:
  selector: { app.kubernetes.io/name: keepwire }
  ports:
    - { name: public, port: 6001, targetPort: public }
---
# For the console, and for Prometheus, which must scrape every pod, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: keepwire-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: keepwire }
  ports:
    - { name: console, port: 6002, targetPort: console }
