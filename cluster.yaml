# Ray's cluster launcher on AWS: a CPU head, spot GPU workers that scale from zero, and one shared file system.
# Fill in each REPLACE, then run `ray up cluster.yaml` from this folder. docs/cluster.md says what each one needs.
cluster_name: orchestration
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  use_internal_ips: true  # you reach the head through your VPN or bastion
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # for drivers and MLflow; trials stay off it
    node_config: &node
      InstanceType: m6i.2xlarge
      ImageId: ami-REPLACE  # Ubuntu with an NVIDIA driver for CUDA 13
      SubnetIds: [subnet-REPLACE]  # a private subnet with a NAT gateway, since nodes install packages and call AWS
      # A group that admits only itself, and SSH from your network. Without one, Ray opens SSH to the world.
      SecurityGroupIds: [sg-REPLACE]
      IamInstanceProfile: {Name: head-profile-REPLACE}  # may use your buckets, start workers, and pass them their role
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      <<: *node
      InstanceType: g5.xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: worker-profile-REPLACE}  # may use your buckets

file_mounts:
  ~/orchestration: .
rsync_exclude: ["**/.git", "**/.venv", "**/runs"]
rsync_filter: [.gitignore]

setup_commands:
  # A new machine's own updates may hold apt's locks for some minutes.
  - >-
    timeout 600 sh -c 'until sudo apt-get update && sudo apt-get install -y nfs-common python3-venv;
    do sleep 10; done'
  - >-
    mountpoint -q /mnt/shared || (sudo mkdir -p /mnt/shared
    && sudo mount -t nfs4 -o nfsvers=4.1,hard fs-REPLACE.efs.us-west-2.amazonaws.com:/ /mnt/shared
    && sudo chown ubuntu /mnt/shared)
  # Ray refuses a node whose Python differs from the head's, even in its last number.
  - >-
    test -x ~/venv/bin/pip || (/usr/bin/python3 -m venv ~/uv && ~/uv/bin/pip install uv
    && ~/uv/bin/uv venv --clear --seed --python 3.14.8 ~/venv)
  - cd ~/orchestration && ~/venv/bin/pip install -c constraints.txt '.[graphs,huggingface,imaging,lightning,onnx]' boto3
  - >-
    grep -q ORCHESTRATION_STORAGE ~/.bashrc
    || echo 'export PATH=~/venv/bin:$PATH ORCHESTRATION_STORAGE=/mnt/shared/runs RAY_USAGE_STATS_ENABLED=0' >> ~/.bashrc
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ORCHESTRATION_STORAGE=/mnt/shared/runs RAY_JOB_STOP_WAIT_TIME_S=90 ray start --head --port=6379
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ORCHESTRATION_STORAGE=/mnt/shared/runs ray start --address=$RAY_HEAD_IP:6379
