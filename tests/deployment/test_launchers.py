import json
import shlex
from importlib.resources import files

import botocore.session
import cfnlint.api
import pytest
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start

from tests.deployment.support import ROOT, assert_only_the_head_stays_and_a100s_are_declared, documents


def launcher(cloud):
    return prepare_config(documents(f"{cloud}.yaml")[0])


def node_configs(cloud):
    return [node["node_config"] for node in launcher(cloud)["available_node_types"].values()]


def start_options(commands):
    """The options of the last command, as `ray start` parses them."""
    return start.make_context("start", shlex.split(commands[-1].split("ray start")[1])).params


@pytest.fixture(params=["aws", "gcp"])
def config(request):
    return launcher(request.param)


def test_ray_accepts_the_file_and_adds_no_installation_of_its_own(config):
    validate_config(config)
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    assert_only_the_head_stays_and_a100s_are_declared(config)
    assert config["available_node_types"]["a100"]["docker"]["worker_run_options"] == ["--gpus=all"]


def test_the_token_is_required_and_the_dashboard_stays_on_loopback(config):
    assert config["auth_mode"] == "token"
    head = start_options(config["head_start_ray_commands"])
    assert head["dashboard_host"] == "127.0.0.1"
    assert head["disable_usage_stats"]
    assert start_options(config["worker_start_ray_commands"])["address"] == f"$RAY_HEAD_IP:{head['port']}"


def test_the_head_knows_the_storage_and_the_tracking_server(config):
    environment = dict(option.removeprefix("--env ").split("=", 1) for option in config["docker"]["head_run_options"])
    assert environment["RAYPATH_STORAGE"].startswith("s3://")
    assert environment["MLFLOW_TRACKING_URI"].startswith("http://10.")
    usual = dict(setting.split("=") for setting in environment["RAYPATH_COMPUTE"].split(","))
    [spot] = [kind for name, kind in config["available_node_types"].items() if "spot" in name]
    assert int(usual["cpus"]) == spot["max_workers"] * spot["resources"]["CPU"]  # more would start A100 nodes


def test_aws_nodes_are_valid_requests_to_ec2():
    ec2 = botocore.session.get_session().get_service_model("ec2")
    for node in node_configs("aws"):
        validate_parameters(node | {"MinCount": 1, "MaxCount": 1}, ec2.operation_model("RunInstances").input_shape)
        assert node["InstanceType"] in ec2.shape_for("InstanceType").enum
        assert node["BlockDeviceMappings"][0]["Ebs"]["Encrypted"]
    markets = [node.get("InstanceMarketOptions") for node in node_configs("aws")]
    assert markets == [None, {"MarketType": "spot"}, None]


def test_aws_nodes_get_the_templates_roles_and_no_open_port_but_ssh():
    assert cfnlint.api.lint((ROOT / "cluster/aws-access.yaml").read_text()) == []
    resources = {
        name: resource["Properties"] for name, resource in documents("aws-access.yaml")[0]["Resources"].items()
    }
    head, worker = (resources[name]["InstanceProfileName"] for name in ("HeadProfile", "WorkerProfile"))
    assert [node["IamInstanceProfile"]["Name"] for node in node_configs("aws")] == [head, worker, worker]
    assert all(node["SecurityGroupIds"] for node in node_configs("aws"))  # Ray's own group opens SSH to everyone
    assert resources["SecurityGroup"]["SecurityGroupIngress"] == [
        {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "CidrIp": {"Ref": "SshFrom"}}
    ]


def test_gcp_nodes_are_valid_instances_of_compute_engine():
    description = files("googleapiclient") / "discovery_cache/documents/compute.v1.json"
    schemas = json.loads(description.read_text())["schemas"]

    def check(value, schema):
        schema = schemas[schema["$ref"]] if "$ref" in schema else schema
        assert (schema["type"] == "object", schema["type"] == "array") == (type(value) is dict, type(value) is list)
        assert value in schema.get("enum", [value])
        if isinstance(value, dict):
            for key, field in value.items():
                check(field, schema["properties"][key])
        elif isinstance(value, list):
            for item in value:
                check(item, schema["items"])

    for node in node_configs("gcp"):
        check(node, schemas["Instance"])
    markets = [node.get("scheduling", {}).get("provisioningModel") for node in node_configs("gcp")]
    assert markets == [None, "SPOT", None]
