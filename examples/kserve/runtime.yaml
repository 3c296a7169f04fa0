apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: llama-gateway
spec:
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8080"
    prometheus.io/path: /metrics
  supportedModelFormats:
    - name: gguf
  containers:
    - name: kserve-container
      image: registry.example.com/llama-gateway:cpu  # yours
      # The gateway finds the model in the folder, and sizes threads and slots from the limits.
      # An InferenceService's arguments follow these, and the last value of a flag wins.
      args: [--port, "8080", --model-dir, /mnt/models, --alias, "{{.Name}}"]
      ports:
        - containerPort: 8080
          protocol: TCP
      startupProbe:
        httpGet: {path: /health, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 360
      # No liveness probe: the gateway replaces a stuck engine, and exits if that does not help.
      readinessProbe:
        httpGet: {path: /health, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 5
        # /health is 503 while an engine restarts, but the gateway holds requests until it is back.
        # So stay in the Service for five minutes, which is enough to load a large model again.
        failureThreshold: 60
      lifecycle:
        preStop:  # serve on until the Service has dropped this pod
          exec:
            command: [sleep, "5"]
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: tmp
      emptyDir: {}
