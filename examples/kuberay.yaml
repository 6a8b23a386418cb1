# A build farm on Kubernetes: a CPU head, and L4 nodes that scale from zero. It needs KubeRay 1.6 or newer.
# See docs/clusters.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: trt-farm  # give it the builders' rights on the bucket (docs/store.md)
  namespace: default
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: trt-farm
  namespace: default
spec:
  rayVersion: "2.61.0"
  # KubeRay makes the token, and keeps it in a secret with the cluster's name.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
  headGroupSpec:
    rayStartParams: {}
    labels: {trt-farm/arch: x86_64}
    template:
      spec:
        serviceAccountName: trt-farm
        containers:
          - name: ray
            # rayproject/ray:2.61.0-py312 with trt-farm[cluster,rtx,tensorrt] and tensorrt-lean.
            image: &image your-registry/trt-farm-node
            env:
              # The GPU models of the groups below, and cpu for a group with none.
              - {name: FARM_AUTOSCALES, value: L4}
              # For gated models in a detached submit. Any other submit brings its user's token along.
              - &hub-token
                name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: hugging-face, key: token, optional: true}
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: l4
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      labels: {trt-farm/arch: x86_64, trt-farm/cc: "8.9", trt-farm/gpu: L4}
      template:
        spec:
          serviceAccountName: trt-farm
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: *image
              env: [*hub-token]
              resources:
                limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: 1}
