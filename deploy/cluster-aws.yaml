# disagg on AWS. Fill in MODEL and IMAGE_ID, an image of the region with NVIDIA's driver and
# Python 3.11 or 3.12, and then:
#
#     pip install boto3
#     ray up deploy/cluster-aws.yaml
#
# This file is checked against Ray's schema. It has never been launched.
cluster_name: disagg
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a # one zone: the cache crosses between the pools
  cache_stopped_nodes: false
  # Ray passes this section over; deploy/ray reads it.
  disagg:
    # Any key of `disagg serve --config`.
    serve:
      model: MODEL
      device: cuda
      tensor_parallel: 8
      prefill: 1
      decode: 1

auth:
  ssh_user: ubuntu

# The `prefill` and `decode` resources count the ranks that a node takes: one for each GPU.
# A worker that finds no room makes Ray start another node, up to max_workers.
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: IMAGE_ID
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  prefill:
    resources: {GPU: 8, prefill: 8}
    min_workers: 1
    max_workers: 4
    node_config:
      InstanceType: p5.48xlarge
      ImageId: IMAGE_ID
      BlockDeviceMappings:
        # In MiB/s. At gp3's default of 125, GLM-5's weights would take over an hour and a half.
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 2000, VolumeType: gp3, Iops: 8000, Throughput: 1000}
  decode:
    resources: {GPU: 8, decode: 8}
    min_workers: 1
    max_workers: 4
    node_config:
      InstanceType: p5en.48xlarge
      ImageId: IMAGE_ID
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 2000, VolumeType: gp3, Iops: 8000, Throughput: 1000}

# Relative to where `ray up` runs: the root of the project.
file_mounts:
  ~/.disagg/source/pyproject.toml: pyproject.toml
  ~/.disagg/source/README.md: README.md
  ~/.disagg/source/disagg: disagg
  ~/.disagg/source/kernels: kernels
  ~/.disagg/launcher: deploy/ray
rsync_exclude: [__pycache__]
cluster_synced_files: [~/ray_bootstrap_config.yaml] # this file, which every host reads

# Further arguments go to pip, such as the --extra-index-url of a ROCm or CPU build of torch.
setup_commands:
  - bash ~/.disagg/launcher/install.sh boto3
head_setup_commands: []
worker_setup_commands: []
# node.py adds the host's address and pools, and leaves alone a Ray that already runs as asked.
# The autoscaler is Ray's older one, as in cluster.yaml, which is tested.
head_start_ray_commands:
  - RAY_enable_autoscaler_v2=0 ~/.disagg/venv/bin/python ~/.disagg/launcher/node.py
    ray start --head --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - RAY_enable_autoscaler_v2=0 ~/.disagg/venv/bin/python ~/.disagg/launcher/service.py start
worker_start_ray_commands:
  - ~/.disagg/venv/bin/python ~/.disagg/launcher/node.py ray start --address=$RAY_HEAD_IP:6379
