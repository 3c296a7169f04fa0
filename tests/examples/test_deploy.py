import json
import re
import shlex
from pathlib import Path

import pytest
from botocore import xform_name
from botocore.validate import validate_parameters
from moto import mock_aws

from examples.sagemaker import deploy
from tests.examples.more_moto import add_missing_operations
from tests.support.sagemaker import DUMMY_AWS

BASICS = [
    *("--image", "123456789012.dkr.ecr.us-east-1.amazonaws.com/llama-gateway:cpu"),
    *("--role", "arn:aws:iam::123456789012:role/sagemaker"),
    *("--model", "owner/repo:Q4_K_M"),
    *("--instance-type", "ml.c5.2xlarge"),
]
ADAPTERS = ["--adapter", "legal=s3://bucket/legal.tar.gz", "--memory-mb", "4096"]


@pytest.fixture(autouse=True)
def aws(monkeypatch):
    for name, value in DUMMY_AWS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(deploy, "POLL_SECONDS", 0)
    with mock_aws():
        yield add_missing_operations(monkeypatch)


@pytest.fixture
def dry_run(capsys):
    """The parameters of each operation, once they have passed botocore's model of the service."""

    def run(*arguments):
        deploy.main([*BASICS, *arguments, "--dry-run"])
        calls = json.loads(capsys.readouterr().out)
        for call in calls:
            service = deploy.client_of(call["service"]).meta.service_model
            [name] = [n for n in service.operation_names if xform_name(n) == call["operation"]]
            shape = service.operation_model(name).input_shape
            validate_parameters(call["parameters"], shape)
            check_what_botocore_skips(call["parameters"], shape)
        return {call["operation"]: call["parameters"] for call in calls}

    return run


def check_what_botocore_skips(value, shape):
    if shape.type_name == "structure":
        for name, member in value.items():
            check_what_botocore_skips(member, shape.members[name])
    elif shape.type_name == "list":
        for member in value:
            check_what_botocore_skips(member, shape.member)
    elif shape.type_name == "integer":
        assert value <= shape.metadata.get("max", value)
    elif shape.type_name == "string":
        assert value in (shape.enum or [value])


def everything():
    sagemaker = deploy.client_of("sagemaker")
    scaling = deploy.client_of("application-autoscaling")
    return [
        *sagemaker.list_models()["Models"],
        *sagemaker.list_endpoint_configs()["EndpointConfigs"],
        *sagemaker.list_endpoints()["Endpoints"],
        *scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"],
    ]


@pytest.mark.parametrize(("scaling", "made"), [([], 3), (["--max-instances", "4"], 4)])
def test_it_creates_and_deletes(scaling, made, capsys):
    deploy.main([*BASICS, *scaling])
    assert "InService" in capsys.readouterr().out
    assert len(everything()) == made
    deploy.main(["--delete"])
    assert everything() == []
    deploy.main(["--delete"])  # as after a creation that got nowhere


def test_a_dry_run_makes_nothing(dry_run):
    assert len(dry_run("--max-instances", "4")) == 5
    assert len(dry_run("--delete")) == 4
    assert everything() == []


def test_what_the_guides_leave_to_memory(dry_run):
    calls = dry_run("--env", "SM_LLAMA_CPP_OVERRIDE_KV=a=int:1")
    environment = calls["create_model"]["PrimaryContainer"]["Environment"]
    assert environment["LLAMA_GATEWAY_DEADLINE"] == "55"
    assert environment["SM_LLAMA_CPP_OVERRIDE_KV"] == "a=int:1"
    [variant] = calls["create_endpoint_config"]["ProductionVariants"]
    assert variant["ContainerStartupHealthCheckTimeoutInSeconds"] >= 600
    assert variant["RoutingConfig"] == {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}
    assert "InferenceAmiVersion" not in variant


def test_gpus_and_prefix_routing(dry_run):
    calls = dry_run("--instance-type", "ml.g6.xlarge", "--prefix-aware", "--instances", "2")
    [variant] = calls["create_endpoint_config"]["ProductionVariants"]
    assert variant["InferenceAmiVersion"].endswith("gpu-4-1")
    assert variant["RoutingConfig"]["RoutingStrategy"] == "PREFIX_AWARE"


@pytest.mark.parametrize(
    ("model", "place"),
    [
        ("owner/repo:Q8_0", '"SM_LLAMA_CPP_MODEL": "owner/repo:Q8_0"'),
        ("s3://bucket/a.gguf", '"SM_LLAMA_CPP_MODEL": "s3://bucket/a.gguf"'),
        ("s3://bucket/model.tar.gz", '"ModelDataUrl": "s3://bucket/model.tar.gz"'),
        ("s3://bucket/folder", '"S3Uri": "s3://bucket/folder/"'),
    ],
)
def test_each_kind_of_model_has_one_place(dry_run, model, place):
    call = json.dumps(dry_run("--model", model)["create_model"])
    assert place in call
    assert call.count(model) == 1


@pytest.mark.parametrize(
    ("instance_type", "size"),
    [("c7i", 100), ("c6gn", 100), ("c6gd", None), ("g6e", None), ("p5", None)],
)
def test_only_an_instance_without_a_disk_gets_a_volume(dry_run, instance_type, size):
    calls = dry_run("--instance-type", f"ml.{instance_type}.4xlarge")
    assert calls["create_endpoint_config"]["ProductionVariants"][0].get("VolumeSizeInGB") == size


def test_a_multi_model_endpoint_with_sessions(dry_run):
    options = ["--multi-model", "--sessions", "--model", "s3://bucket/models"]
    container = dry_run(*options)["create_model"]["PrimaryContainer"]
    assert (container["Mode"], container["ModelDataUrl"]) == ("MultiModel", "s3://bucket/models/")
    assert container["Environment"]["SAGEMAKER_ENABLE_STATEFUL_SESSIONS"] == "true"
    assert "SM_LLAMA_CPP_MODEL" not in container["Environment"]


def serving():
    """The model that the endpoint runs, and on how many instances."""
    sagemaker = deploy.client_of("sagemaker")
    name = sagemaker.describe_endpoint(EndpointName="llama-gateway")["EndpointConfigName"]
    [variant] = sagemaker.describe_endpoint_config(EndpointConfigName=name)["ProductionVariants"]
    container = sagemaker.describe_model(ModelName=variant["ModelName"])["PrimaryContainer"]
    return container["Environment"]["SM_LLAMA_CPP_MODEL"], variant["InitialInstanceCount"]


def test_an_update_keeps_the_fleets_size_and_leaves_only_the_new_version(aws, capsys):
    deploy.main([*BASICS, "--name", "llama-gateway-2"])
    deploy.main([*BASICS, "--instances", "3", "--max-instances", "4"])
    update = [*BASICS, "--update", "--max-instances", "4", "--model"]
    deploy.main([*update, "owner/second"])
    assert (serving(), len(everything())) == (("owner/second", 3), 7)
    assert "deregister" not in capsys.readouterr().out
    deploy.main([*update, "owner/third", "--instance-type", "ml.m5.xlarge"])
    assert (serving(), len(everything())) == (("owner/third", 3), 7)
    assert "deregister" in capsys.readouterr().out


def test_a_failed_update_is_reported_and_the_old_version_stays(aws, capsys):
    deploy.main(BASICS)
    aws.failure = "It did not pass the ping."
    with pytest.raises(SystemExit, match="did not pass the ping"):
        deploy.main([*BASICS, "--update", "--model", "owner/broken"])
    assert re.findall(r"s  (\w+)", capsys.readouterr().out)[1:] == ["Updating", "InService"]
    assert serving() == ("owner/repo:Q4_K_M", 1)
    deploy.main(["--delete"])
    assert everything() == []


def test_the_manuals_commands_deploy_update_and_delete(dry_run, capsys):
    def commands(page):
        text = (Path(__file__).parents[2] / "docs/how-to" / page).read_text().replace("\\\n", "")
        text = text.replace("$REPOSITORY:cpu", BASICS[1]).replace("$ROLE", BASICS[3])
        return map(shlex.split, re.findall(r"(?m)^python examples/sagemaker/deploy.py (.*)", text))

    create, delete = commands("deploy-to-sagemaker.md")
    [update] = commands("roll-out-a-model.md")
    for arguments, made in [(create, 3), (update, 3), (delete, 0)]:
        dry_run(*arguments)
        deploy.main(arguments)
        assert len(everything()) == made
        capsys.readouterr()


def test_an_update_of_nothing_makes_nothing():
    with pytest.raises(SystemExit, match="Could not find endpoint"):
        deploy.main([*BASICS, "--update"])
    assert everything() == []


def test_adapters_are_components_on_a_base(aws, dry_run):
    assert "ExecutionRoleArn" in dry_run(*ADAPTERS)["create_endpoint_config"]
    assert "update_endpoint" in dry_run(*ADAPTERS, "--update")
    deploy.main([*BASICS, *ADAPTERS])
    deploy.main([*BASICS, *ADAPTERS, "--update", "--adapter", "tax=s3://bucket/tax.tar.gz"])
    assert list(aws.components) == ["llama-gateway-base", "legal", "tax"]
    [model] = deploy.client_of("sagemaker").list_models()["Models"]
    assert aws.components["llama-gateway-base"]["ModelName"] == model["ModelName"]
    assert aws.components["tax"]["Container"] == {"ArtifactUrl": "s3://bucket/tax.tar.gz"}
    with pytest.raises(SystemExit, match="every --adapter"):
        deploy.main([*BASICS, "--update"])
    deploy.main([*BASICS, *ADAPTERS, "--update"])
    assert list(aws.components) == ["llama-gateway-base", "legal"]
    deploy.main(["--delete"])
    assert (everything(), aws.components) == ([], {})


def test_a_deletion_stops_the_instances_even_if_other_calls_are_denied(aws):
    deploy.main(BASICS)
    aws.failure = "Access is denied."
    with pytest.raises(SystemExit, match="denied"):
        deploy.main(["--delete"])
    assert everything() == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (BASICS[:-2], "give --instance-type"),
        ([*BASICS, "--env", "HF_TOKEN"], "NAME=VALUE\n"),
        ([*BASICS, "--multi-model"], "must be an S3 prefix"),
        ([*BASICS, *ADAPTERS[:2]], "give --memory-mb"),
        ([*BASICS, "--prefix-aware"], "--instances 2"),
        ([*BASICS, "--instances", "3", "--max-instances", "2"], "at least --instances"),
    ],
)
def test_mistakes_stop_it_before_any_call(arguments, named, capsys):
    with pytest.raises(SystemExit):
        deploy.main(arguments)
    assert named in capsys.readouterr().err
    assert everything() == []
