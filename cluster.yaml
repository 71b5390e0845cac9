# For `ray up`, on AWS. docs/cluster.md says what to fill in. This file holds no secret.
cluster_name: tsplat
max_workers: 4
idle_timeout_minutes: 10

# With no security group given, Ray makes one that admits SSH and the cluster's own nodes, and nothing else.
provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # The head runs the driver and the autoscaler, and no workers.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # The region's id of the x86-64 "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)", driver 580 or later.
      ImageId: &image YOUR-AMI-ID
      IamInstanceProfile: {Name: YOUR-HEAD-PROFILE}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 4
    # gpu_memory_gb is the memory of each GPU, which placement needs before a node has started.
    resources: {CPU: 48, GPU: 4, gpu_memory_gb: 48}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      IamInstanceProfile: {Name: YOUR-WORKER-PROFILE}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 1500, VolumeType: gp3, Throughput: 1000, Iops: 4000}}

file_mounts:
  ~/tsplat/dist: ./dist
  ~/tsplat/constraints.txt: ./constraints.txt
  # The hub token goes from your own machine to each node over SSH.
  ~/.cache/huggingface/token: ~/.cache/huggingface/token

setup_commands:
  # Triton compiles its launcher with gcc and Python's headers. The image locks apt for updates on first boot.
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y build-essential python3-venv
  # The image's Python is 3.12. uv installs a build of 3.14 that includes the headers.
  - python3 -m venv ~/uv && ~/uv/bin/pip install -c ~/tsplat/constraints.txt uv
  - ~/uv/bin/uv venv --allow-existing --managed-python --python 3.14 ~/venv
  - >-
    ~/uv/bin/uv pip install --python ~/venv/bin/python -c ~/tsplat/constraints.txt --reinstall-package tsplat
    "$(ls ~/tsplat/dist/*.whl)[s3]" "ray[default]" boto3
  - sudo install -d -o ubuntu -g ubuntu /scratch/tsplat
  - >-
    grep -q TSPLAT_WORKSPACE ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH RAY_AUTH_MODE=token
    RAY_USAGE_STATS_ENABLED=0 TSPLAT_WORKSPACE=s3://YOUR-BUCKET/tsplat' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_AUTH_MODE=token ray start --head --port=6379 --include-dashboard=false
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
