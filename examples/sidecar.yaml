# A sidecar keeps a Triton repository at the newest release. Triton polls it, and loads each new version
# before it drops the old. The sidecar sees no GPU, so --target and --runtime say which engine.
# An init container that restarts always is a sidecar since Kubernetes 1.29.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embeddings
spec:
  selector:
    matchLabels: {app: embeddings}
  template:
    metadata:
      labels: {app: embeddings}
    spec:
      serviceAccountName: engine-reader  # may read the bucket
      initContainers:
        - name: watch
          image: your-registry/trt-farm  # the `farm` stage of image.Dockerfile
          restartPolicy: Always
          command: [farm, pull, minilm, --channel, prod, --target, l4, --runtime, tensorrt=10.16.1.11,
                    --triton, /models, --watch, --json]
          env:
            - {name: FARM_STORE, value: "s3://engines/prod"}
            - {name: FARM_CACHE, value: /cache}
          # The server starts when the first release is in place.
          startupProbe:
            exec: {command: [test, -e, /models/minilm/config.pbtxt]}
            periodSeconds: 2
            failureThreshold: 900
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: cache, mountPath: /cache}
      containers:
        - name: server
          image: your-registry/tritonserver  # with the TensorRT that --runtime names
          command: [tritonserver, --model-repository=/models, --model-control-mode=poll]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          emptyDir: {}
        # The node's pods share one download, and still start while the store is unreachable.
        - name: cache
          hostPath: {path: /var/cache/trt-farm, type: DirectoryOrCreate}
