# Kimi-Linear on two H100s in AWS: one prefills, and one decodes.
# deploy/cluster-aws.yaml explains each section. Fill in IMAGE_ID, and from the project's root:
#
#     ray up deploy/ray/examples/kimi-linear-2.yaml
cluster_name: disagg
max_workers: 3
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a
  cache_stopped_nodes: false
  disagg:
    serve:
      model: moonshotai/Kimi-Linear-48B-A3B-Instruct
      quantization: fp8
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
    resources: {GPU: 1, prefill: 1}
    min_workers: 1
    max_workers: 1
    node_config: &gpu_node
      InstanceType: p5.4xlarge
      ImageId: *image
      BlockDeviceMappings:
        # Room for two checkpoints, read at 1,000 MiB/s.
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 400, VolumeType: gp3, Iops: 8000, Throughput: 1000}
  decode:
    resources: {GPU: 1, decode: 1}
    min_workers: 1
    max_workers: 2 # a change of model needs a second decode worker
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
