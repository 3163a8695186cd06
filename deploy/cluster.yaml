# disagg on machines that you already have. Fill in the four words in capitals, and then:
#
#     ray up deploy/cluster.yaml
#
# docs/deployment.md says what the hosts need.
cluster_name: disagg

provider:
  type: local
  head_ip: &head HEAD_HOST
  worker_ips: &workers [WORKER_HOST]
  # Ray passes this section over; deploy/ray reads it.
  disagg:
    # Lists of the hosts above. A host may be in both pools, and the head in neither.
    pools:
      prefill: [*head]
      decode: *workers
    # Any key of `disagg serve --config`. Unless `prefill` or `decode` is given, each host of
    # that pool runs one worker.
    serve:
      model: MODEL

auth:
  ssh_user: SSH_USER
  # Ray copies this key to the head, which sets the other hosts up with it. Make one for the purpose.
  ssh_private_key: ~/.ssh/disagg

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
  - bash ~/.disagg/launcher/install.sh
# node.py adds the host's address and pools, and leaves alone a Ray that already runs as asked.
# Ray's newer autoscaler never starts the hosts of a `local` provider.
head_start_ray_commands:
  - RAY_enable_autoscaler_v2=0 ~/.disagg/venv/bin/python ~/.disagg/launcher/node.py
    ray start --head --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - RAY_enable_autoscaler_v2=0 ~/.disagg/venv/bin/python ~/.disagg/launcher/service.py start
worker_start_ray_commands:
  - ~/.disagg/venv/bin/python ~/.disagg/launcher/node.py ray start --address=$RAY_HEAD_IP:6379
