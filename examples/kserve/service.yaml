apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: smollm2
  annotations:
    serving.kserve.io/deploymentMode: Standard
    serving.kserve.io/autoscalerClass: keda
spec:
  predictor:
    model:
      modelFormat:
        name: gguf
      runtime: llama-gateway
      # KServe downloads a whole repository, so name one that holds a single GGUF file.
      storageUri: hf://HuggingFaceTB/SmolLM2-360M-Instruct-GGUF
      args: [--ctx-size, "8192", --parallel, "4"]
    terminationGracePeriodSeconds: 40  # 5 s of preStop, 25 s of draining, and the engine's exit
    minReplicas: 1
    maxReplicas: 8
    autoScaling:
      metrics:
        - type: External
          external:
            metric:
              backend: prometheus
              serverAddress: http://prometheus-server.monitoring.svc  # yours
              # Running requests count too. Otherwise an empty queue would remove the very
              # replicas that keep it empty.
              query: >-
                sum(llama_gateway_queue_depth{pod=~"smollm2-predictor-.*"})
                + sum(llama_gateway_requests_running{pod=~"smollm2-predictor-.*"})
            target:
              type: Value
              value: "6"  # for each replica: four running and two waiting
