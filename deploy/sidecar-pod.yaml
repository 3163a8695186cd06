# An application with a gateway beside it, for a Helm release named disagg in the same namespace.
# They talk over a Unix socket. The `app` container stands for yours.
apiVersion: v1
kind: Pod
metadata:
  name: app-with-disagg
  labels:
    disagg/sidecar-of: disagg # the release's NetworkPolicy lets it in, and its PodMonitor finds it
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 60
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    fsGroup: 1000 # a container of any other user can then open the socket too
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: gateway
      image: disagg:0.1.0-cpu
      restartPolicy: Always # a native sidecar: ready before the application, and stopped after it
      command: [disagg, gateway]
      args:
        - --controller=disagg-head-svc:7000
        - --grpc-socket=/run/disagg/socket/grpc
        - --host=0.0.0.0 # HTTP, for the probes and Prometheus
        - --http-port=8002
        - --api-key-file=/run/disagg/keys/api-key
        - --cluster-secret-file=/run/disagg/keys/cluster-secret
      ports: [{name: disagg-http, containerPort: 8002}]
      startupProbe: {httpGet: {path: /ready, port: 8002}, periodSeconds: 1, failureThreshold: 3600}
      livenessProbe: {httpGet: {path: /health, port: 8002}, timeoutSeconds: 10, failureThreshold: 6}
      resources:
        requests: {cpu: 250m, memory: 256Mi}
      securityContext: &confined
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: socket, mountPath: /run/disagg/socket}
        - {name: keys, mountPath: /run/disagg/keys, readOnly: true}
        - {name: tmp, mountPath: /tmp}
  containers:
    - name: app
      image: disagg:0.1.0-cpu
      command: [disagg, generate, Hello!, --max-tokens=20, --address=unix:/run/disagg/socket/grpc]
      env:
        - name: DISAGG_API_KEY
          valueFrom: {secretKeyRef: {name: disagg-keys, key: api-key}}
      securityContext: *confined
      volumeMounts:
        - {name: socket, mountPath: /run/disagg/socket}
  volumes:
    - {name: socket, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    - name: keys
      projected:
        sources:
          - secret:
              name: disagg-keys
              items: [{key: api-key, path: api-key}, {key: cluster-secret, path: cluster-secret}]
