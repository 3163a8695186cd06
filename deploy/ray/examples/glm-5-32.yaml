# GLM-5 on four nodes of eight H100s in AWS: two prefill, and two decode. Each worker spans nodes,
# and its ranks talk over TCP until you add your subnet's EFA NetworkInterfaces to node_config.
# deploy/cluster-aws.yaml explains each section. Fill in IMAGE_ID, and from the project's root:
#
#     ray up deploy/ray/examples/glm-5-32.yaml
cluster_name: disagg
max_workers: 6
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a
  cache_stopped_nodes: false
  disagg:
    serve:
      model: zai-org/GLM-5-FP8
      kv_cache_dtype: fp8_ds_mla
      prefill_tensor_parallel: 8
      prefill_pipeline_parallel: 2
      decode_tensor_parallel: 2
      decode_data_parallel: 8
      decode_expert_parallel: true
      device: cuda

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image IMAGE_ID
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  prefill:
    resources: {GPU: 8, prefill: 8}
    min_workers: 2
    max_workers: 2
    node_config: &gpu_node
      InstanceType: p5.48xlarge
      ImageId: *image
      BlockDeviceMappings:
        # Room for two checkpoints, read at up to 4,000 MiB/s: 256 KiB for each of the IOPS.
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 2000, VolumeType: io2, Iops: 16000}
  decode:
    resources: {GPU: 8, decode: 8}
    min_workers: 2
    max_workers: 4 # a change of model needs a second decode worker
    node_config: *gpu_node

file_mounts:
  ~/.disagg/source/pyproject.toml: pyproject.toml
  ~/.disagg/source/README.md: README.md
  ~/.disagg/source/disagg: disagg
  ~/.disagg/source/kernels: kernels
  ~/.disagg/launcher: deploy/ray
rsync_exclude: [__pycache__]
cluster_synced_files: [~/ray_bootstrap_config.yaml]

setup_commands:
  - bash ~/.disagg/launcher/install.sh boto3
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - RAY_enable_autoscaler_v2=0 ~/.disagg/venv/bin/python ~/.disagg/launcher/node.py
    ray start --head --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - RAY_enable_autoscaler_v2=0 ~/.disagg/venv/bin/python ~/.disagg/launcher/service.py start
worker_start_ray_commands:
  - ~/.disagg/venv/bin/python ~/.disagg/launcher/node.py ray start --address=$RAY_HEAD_IP:6379
