# It needs the secret muster-coordinator-tls; see docs/deploying.md.
apiVersion: v1
kind: Service
metadata:
  name: muster-coordinator
spec:
  selector: {app.kubernetes.io/name: muster-coordinator}
  ports:
    - {name: grpc, port: 7470}
    - {name: https, port: 7471}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: muster-coordinator
spec:
  serviceName: muster-coordinator
  # Never more: each would have a database of its own. Jobs train on while it restarts.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: muster-coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: muster-coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: muster:0.1.0
          command: [muster-coordinator]
          args: [--state-dir, /var/lib/muster/state, --listen, "0.0.0.0:7470", --http, "0.0.0.0:7471"]
          env:
            - {name: MUSTER_TLS_DIR, value: /etc/muster/tls}
            # For `kubectl exec ... -- muster`.
            - {name: MUSTER_TOKEN_FILE, value: /var/lib/muster/state/admin.token}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: https, containerPort: 7471}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/muster}
            - {name: tls, mountPath: /etc/muster/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: muster-coordinator-tls, defaultMode: 0440}
  volumeClaimTemplates:
    # Block storage, since SQLite's WAL does not work over a network filesystem.
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
