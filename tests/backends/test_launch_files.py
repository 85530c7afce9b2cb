"""cluster.yaml and the manual's KubeRay example, as Ray's own code reads them."""

import json
import re
import subprocess
import tomllib
from importlib.resources import files

import boto3
import jsonschema
import pytest
from moto import mock_aws
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML
from support import REPOSITORY

from orchestration.backends.ray.capacity import Helper

LAUNCHER = (REPOSITORY / "cluster.yaml").read_text()
MANUAL = (REPOSITORY / "docs/cluster.md").read_text()
PYTHON = (REPOSITORY / ".python-version").read_text().strip()
GPU_WORKER = Helper("worker", cpus=1, gpus=1).bundle


def holds(node, bundle):
    return all(node.get(resource, 0) >= amount for resource, amount in bundle.items())


def test_the_launcher_file_fits_rays_schema_and_opens_no_port():
    cluster = YAML(typ="safe").load(LAUNCHER)
    jsonschema.validate(cluster, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text()))
    kinds = cluster["available_node_types"]
    assert "GPU" not in kinds[cluster["head_node_type"]]["resources"]
    assert (kinds["gpu"]["min_workers"], kinds["gpu"]["resources"]["GPU"]) == (0, 1)
    assert cluster["provider"]["use_internal_ips"]
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in kinds.values())
    assert "0.0.0.0" not in LAUNCHER
    assert "ORCHESTRATION_STORAGE=/mnt/shared" in cluster["head_start_ray_commands"][-1]


def test_every_node_gets_our_python_and_every_extra():
    extras = set(tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"])
    for text in (LAUNCHER, MANUAL):
        assert set(re.search(r"'\.\[(.*)]'", text)[1].split(",")) == extras - {"dev"}
        assert re.search(r"(?:--python |FROM python:)(\d+\.\d+)", text)[1] == PYTHON
    for name, commands in YAML(typ="safe").load(LAUNCHER).items():
        for command in commands if name.endswith("_commands") else ():
            subprocess.run(["bash", "-n", "-c", command], check=True)


@mock_aws
@pytest.mark.slow
def test_ray_starts_the_launcher_files_instances_in_a_mock_of_aws(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # for the SSH key that Ray makes
    ec2, iam = boto3.client("ec2", "us-west-2"), boto3.client("iam")
    network = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    made = {
        "ami": ec2.describe_images()["Images"][0]["ImageId"],
        "subnet": ec2.create_subnet(VpcId=network, CidrBlock="10.0.0.0/24")["Subnet"]["SubnetId"],
        "sg": ec2.create_security_group(GroupName="ray", Description="ray", VpcId=network)["GroupId"],
    }
    for name in ("head", "worker"):
        iam.create_instance_profile(InstanceProfileName=f"{name}-profile-REPLACE")
    filled = re.sub(r"\b(ami|subnet|sg)-REPLACE", lambda blank: made[blank[1]], LAUNCHER)
    config = AWSNodeProvider.fillout_available_node_types_resources(prepare_config(YAML(typ="safe").load(filled)))
    validate_config(config)
    config = AWSNodeProvider.bootstrap_config(config)
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    for name, kind in config["available_node_types"].items():
        provider.create_node(kind["node_config"], {"ray-user-node-type": name}, 1)

    started = [one for group in ec2.describe_instances()["Reservations"] for one in group["Instances"]]
    assert {(one["InstanceType"], one["IamInstanceProfile"]["Arn"].rpartition("/")[2]) for one in started} == {
        ("m6i.2xlarge", "head-profile-REPLACE"),
        ("g5.xlarge", "worker-profile-REPLACE"),
    }
    assert not any(one.get("PublicIpAddress") for one in started)
    assert holds(config["available_node_types"]["gpu"]["resources"], GPU_WORKER)


def test_kuberays_autoscaler_finds_room_for_a_worker_in_the_examples_pods():
    job = YAML(typ="safe").load(re.search(r"```yaml\n(apiVersion.*?)```", MANUAL, re.DOTALL)[1])
    cluster = {"metadata": {"name": "sweep", "namespace": "default"}, "spec": job["spec"]["rayClusterSpec"]}
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    assert [name for name, kind in kinds.items() if holds(kind["resources"], GPU_WORKER)] == ["gpu"]
    assert f"ray=={cluster['spec']['rayVersion']}\n" in (REPOSITORY / "constraints.txt").read_text()
