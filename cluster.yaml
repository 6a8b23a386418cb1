# A build farm on AWS: a CPU head, and GPU nodes that scale from zero. See docs/clusters.md.
# Before `ray up cluster.yaml`: run `make wheel` and `ray get-auth-token --generate`, make the two instance
# profiles, and set the ImageId.
# A submit starts a node for each kind of GPU that its targets name, and the A100 and H100 nodes cost tens of
# dollars an hour. Set max_workers to 0 for the kinds that you do not want.
cluster_name: trt-farm
max_workers: 18
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  # Every node must have the same Ray and the same Python.
  image: rayproject/ray:2.61.0-py312-gpu
  head_image: rayproject/ray:2.61.0-py312-cpu
  container_name: ray

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {}
    labels: {trt-farm/arch: x86_64}
    node_config:
      InstanceType: m6i.2xlarge
      # For all nodes: an image of your region with Docker, NVIDIA's container toolkit and driver 580 or newer.
      # Ray's own default is Ubuntu 18.04.
      ImageId: &image ami-REPLACE-ME
      # The bucket's rights for builders (docs/store.md), and Ray's own to start nodes.
      IamInstanceProfile: {Name: trt-farm-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3}}
  t4:
    min_workers: 0
    max_workers: 4
    resources: {}
    labels: {trt-farm/arch: x86_64, trt-farm/cc: "7.5", trt-farm/gpu: T4}
    node_config: &gpu-node
      InstanceType: g4dn.2xlarge
      ImageId: *image
      # The bucket's rights for builders (docs/store.md).
      IamInstanceProfile: {Name: trt-farm-builder}
      BlockDeviceMappings: *disk
  a10g:
    min_workers: 0
    max_workers: 4
    resources: {}
    labels: {trt-farm/arch: x86_64, trt-farm/cc: "8.6", trt-farm/gpu: A10G}
    node_config: {<<: *gpu-node, InstanceType: g5.4xlarge}
  l4:
    min_workers: 0
    max_workers: 4
    resources: {}
    labels: {trt-farm/arch: x86_64, trt-farm/cc: "8.9", trt-farm/gpu: L4}
    node_config: {<<: *gpu-node, InstanceType: g6.4xlarge}
  l40s:
    min_workers: 0
    max_workers: 4
    resources: {}
    labels: {trt-farm/arch: x86_64, trt-farm/cc: "8.9", trt-farm/gpu: L40S}
    node_config: {<<: *gpu-node, InstanceType: g6e.4xlarge}
  a100:
    min_workers: 0
    max_workers: 1
    resources: {}
    labels: {trt-farm/arch: x86_64, trt-farm/cc: "8.0", trt-farm/gpu: A100}
    node_config: {<<: *gpu-node, InstanceType: p4d.24xlarge}
  h100:
    min_workers: 0
    max_workers: 1
    resources: {}
    labels: {trt-farm/arch: x86_64, trt-farm/cc: "9.0", trt-farm/gpu: H100}
    node_config: {<<: *gpu-node, InstanceType: p5.48xlarge}

file_mounts:
  ~/dist: ./dist
  # The cluster's token. The launcher of Ray 2.60 would not send it by itself.
  ~/.ray/auth_token: ~/.ray/auth_token
  # For gated models in a detached submit. Any other submit brings its user's token along.
  # ~/hf_token: ~/.cache/huggingface/token

setup_commands:
  # Without the second install, pip would keep the old code of a wheel whose version has not changed.
  - >-
    wheel=$(ls -t ~/dist/trt_farm-*.whl | head -n 1) &&
    pip install "$wheel[cluster,rtx]" && pip install --force-reinstall --no-deps "$wheel"

# Forward-compatible builds need the lean runtime, at the version of the full one.
worker_setup_commands:
  - pip install "tensorrt==10.16.*" "tensorrt-lean==10.16.*"
  - >-
    python -m venv ~/trt11 &&
    ~/trt11/bin/pip install "tensorrt==11.4.*" "tensorrt-lean==11.4.*" "polygraphy==0.53.*" numpy

head_start_ray_commands:
  - ray stop
  - >-
    HF_TOKEN_PATH=~/hf_token RAY_enable_autoscaler_v2=1
    RAY_AUTH_MODE=token ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - HF_TOKEN_PATH=~/hf_token FARM_TOOLCHAINS=~/trt11 RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
