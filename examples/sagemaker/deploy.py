"""Create, update or delete a SageMaker endpoint for llama-gateway. Copy it; it needs only boto3."""

import argparse
import functools
import json
import re
import sys
import time

import boto3
from botocore.exceptions import BotoCoreError, ClientError

# Its driver (580) runs the image's CUDA without compatibility libraries.
GPU_AMI = "al2023-ami-sagemaker-inference-gpu-4-1"
START_SECONDS = 1800  # This is to download and load the model. SageMaker allows up to 3600.
START = {
    "ModelDataDownloadTimeoutInSeconds": START_SECONDS,
    "ContainerStartupHealthCheckTimeoutInSeconds": START_SECONDS,
}
POLL_SECONDS = 15
SCALING = "application-autoscaling"
client_of = functools.cache(boto3.client)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add, action = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--name", default="llama-gateway", help="of the endpoint, its configuration and its model")
    add("--image", help="the image's URI in ECR")
    add("--role", help="the ARN of a SageMaker execution role")
    add("--model", help="owner/repo[:QUANT], hf://..., or s3:// for a .gguf, .tar.gz or prefix")
    add("--instance-type", help="such as ml.c7i.2xlarge or ml.g6.xlarge")
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="a container setting")
    add("--volume-gb", type=int, help="of disk, where the instance has none (default: 100)")
    add("--instances", type=int, default=1, help="to start with, and the fewest (default: 1)")
    add("--max-instances", type=int, help="autoscale up to this many")
    add("--concurrency", type=int, default=8, help="requests to aim for per instance (default: 8)")
    add("--prefix-aware", action="store_true", help="route like prompts to the same instance")
    add("--multi-model", action="store_true", help="serve every model under the S3 prefix --model")
    add("--sessions", action="store_true", help="let callers open stateful sessions")
    add("--adapter", action="append", default=[], metavar="NAME=S3_URI", help="a LoRA's .tar.gz")
    add("--memory-mb", type=int, help="with --adapter, the memory to reserve for the model")
    add("--dry-run", action="store_true", help="print the API calls and make none")
    action("--update", action="store_true", help="move the running endpoint to these options")
    action("--delete", action="store_true", help="delete what was made under --name")
    options = parser.parse_args(arguments)
    needed = ["image", "role", "model", "instance_type"] + ["memory_mb"] * bool(options.adapter)
    missing = [f"--{name}".replace("_", "-") for name in needed if not getattr(options, name)]
    is_prefix = re.fullmatch(r"(?i)s3://.+(?<!\.gguf)(?<!\.tar\.gz)", options.model or "")
    least, most = options.instances, options.max_instances
    adapters, multi_model = options.adapter, options.multi_model
    for is_wrong, message in [
        (missing and not options.delete, f"to deploy an endpoint, give {', '.join(missing)}"),
        (not all("=" in each for each in options.env), "--env takes NAME=VALUE"),
        (not all("=s3://" in each for each in adapters), "--adapter takes NAME=s3://..."),
        (min(least, options.concurrency) < 1, "--instances and --concurrency must be at least 1"),
        (most is not None and most < least, "--max-instances must be at least --instances"),
        (options.prefix_aware and least < 2, "--prefix-aware needs --instances 2 or more"),
        (multi_model and not is_prefix, "with --multi-model, --model must be an S3 prefix"),
        (multi_model and has_gpu(options), "--multi-model needs an instance without a GPU"),
        (adapters and (multi_model or most), "--adapter rules out --multi-model and autoscaling"),
    ]:
        if is_wrong:
            parser.error(message)
    return options


def has_gpu(options):
    return (options.instance_type or "").startswith(("ml.g", "ml.p"))


def container(options):
    environment = {
        "LLAMA_GATEWAY_DEADLINE": "55",  # SageMaker's 60 s begin before the request arrives.
        "XDG_CACHE_HOME": "/tmp/cache",  # Downloads go to the instance's large volume.
    }
    definition, model = {"Image": options.image, "Environment": environment}, options.model
    if options.multi_model:
        definition |= {"Mode": "MultiModel", "ModelDataUrl": model.rstrip("/") + "/"}
    elif not model.startswith("s3://") or model.lower().endswith(".gguf"):
        environment["SM_LLAMA_CPP_MODEL"] = model  # The gateway fetches it, with its shards.
    elif model.endswith(".tar.gz"):
        definition["ModelDataUrl"] = model
    else:
        source = {"S3Uri": model.rstrip("/") + "/", "S3DataType": "S3Prefix"}
        definition["ModelDataSource"] = {"S3DataSource": source | {"CompressionType": "None"}}
    if options.sessions:
        environment["SAGEMAKER_ENABLE_STATEFUL_SESSIONS"] = "true"
    environment.update(setting.split("=", 1) for setting in options.env)
    return definition


def configuration(options, version, instances):
    variant = START | {
        "VariantName": "AllTraffic",
        "InstanceType": options.instance_type,
        "InitialInstanceCount": instances,
        # The default is random, which queues requests behind long ones while an instance idles.
        "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
    }
    if options.prefix_aware:
        prefix = {"PrefixLength": 2048, "ConcurrencyThreshold": options.concurrency}
        routing = {"RoutingStrategy": "PREFIX_AWARE", "PrefixAwareRoutingConfig": prefix}
        variant["RoutingConfig"] = routing
    if has_gpu(options):
        variant["InferenceAmiVersion"] = GPU_AMI
    # SageMaker refuses a size for instances that have a local disk, such as ml.g6 and ml.c5d.
    if options.volume_gb or not re.match(r"ml\.(g|p[^23]|trn|dl|\w+\d\w*d)", options.instance_type):
        variant["VolumeSizeInGB"] = options.volume_gb or 100
    if not options.adapter:
        return {"ProductionVariants": [variant | {"ModelName": version}]}
    # To replace the base component, SageMaker starts a new copy on a spare instance.
    spare = {"Status": "ENABLED", "MinInstanceCount": instances, "MaxInstanceCount": instances + 1}
    variant["ManagedInstanceScaling"] = spare
    return {"ProductionVariants": [variant], "ExecutionRoleArn": options.role}


def components(options, version, existing):
    """The model becomes the inference component NAME-base, and each adapter one on top of it."""
    base, resources = f"{options.name}-base", {"MinMemoryRequiredInMb": options.memory_mb}
    if has_gpu(options):
        resources["NumberOfAcceleratorDevicesRequired"] = 1
    model = {"ModelName": version, "ComputeResourceRequirements": resources}
    copies = {"RuntimeConfig": {"CopyCount": options.instances}}
    wanted = {base: {"Specification": model | {"StartupParameters": START}, **copies}}
    for name, uri in (each.split("=", 1) for each in options.adapter):
        adapter = {"BaseInferenceComponentName": base, "Container": {"ArtifactUrl": uri}}
        wanted[name] = {"Specification": adapter}
    for name, fields in wanted.items():
        fields["InferenceComponentName"] = name
        if name in existing:
            yield "sagemaker", "update_inference_component", fields
        else:
            fields |= {"VariantName": "AllTraffic"} if name == base else {}
            yield "sagemaker", "create_inference_component", fields | {"EndpointName": options.name}
    for name in sorted(set(existing) - set(wanted)):
        yield "sagemaker", "delete_inference_component", {"InferenceComponentName": name}


def scaling_target(name):
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{name}/variant/AllTraffic",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


def autoscaling(options):
    target = scaling_target(options.name)
    bounds = {"MinCapacity": options.instances, "MaxCapacity": options.max_instances}
    yield SCALING, "register_scalable_target", target | bounds
    metric = {"PredefinedMetricType": "SageMakerVariantConcurrentRequestsPerModelHighResolution"}
    tracking = {"PredefinedMetricSpecification": metric, "TargetValue": options.concurrency}
    policy = {"PolicyName": options.name, "PolicyType": "TargetTrackingScaling"}
    policy["TargetTrackingScalingPolicyConfiguration"] = tracking
    yield SCALING, "put_scaling_policy", target | policy


def deployment(options, look_up):
    """Each call is a service, an operation and its parameters."""
    name, version, instances = options.name, options.name, options.instances
    endpoint, target, keeps_scaling = {"EndpointName": name}, scaling_target(name), False
    existing = component_names(name, look_up) if options.update else []
    if existing and not options.adapter:
        raise RuntimeError("This endpoint has inference components. Give every --adapter again.")
    if options.update:  # Models and configurations never change, so each update makes new ones.
        version = f"{name}-{time.time_ns() // 10**6}"
        if (running := look_up("describe_endpoint", **endpoint)) and options.max_instances:
            now = running["ProductionVariants"][0]["CurrentInstanceCount"]
            instances = max(instances, min(now, options.max_instances))  # Keep up with the load.
            old = {"EndpointConfigName": running["EndpointConfigName"]}
            variant = look_up("describe_endpoint_config", **old)["ProductionVariants"][0]
            keeps_scaling = variant["InstanceType"] == options.instance_type
    model = {"ExecutionRoleArn": options.role, "PrimaryContainer": container(options)}
    yield "sagemaker", "create_model", {"ModelName": version, **model}
    config = {"EndpointConfigName": version}
    yield "sagemaker", "create_endpoint_config", config | configuration(options, version, instances)
    if options.update and not keeps_scaling:  # An autoscaled variant cannot change its type.
        yield SCALING, "deregister_scalable_target", target
    yield "sagemaker", "update_endpoint" if options.update else "create_endpoint", config | endpoint
    if options.adapter:
        yield from components(options, version, existing)
    if options.max_instances:
        yield from autoscaling(options)
    if options.update:
        yield from old_versions(name, look_up, keep=version)


def deletion(name, look_up):
    yield SCALING, "deregister_scalable_target", scaling_target(name)
    for each in sorted(component_names(name, look_up), key=f"{name}-base".__eq__):
        yield "sagemaker", "delete_inference_component", {"InferenceComponentName": each}
    yield "sagemaker", "delete_endpoint", {"EndpointName": name}
    yield from old_versions(name, look_up)


def component_names(name, look_up):
    found = look_up("list_inference_components", EndpointNameEquals=name)
    return [each["InferenceComponentName"] for each in found.get("InferenceComponents", [])]


def old_versions(name, look_up, keep=None):
    for kind, key in (("endpoint_config", "EndpointConfig"), ("model", "Model")):
        found = look_up(f"list_{kind}s", NameContains=name).get(f"{key}s", [])
        for each in sorted({name, *(each[f"{key}Name"] for each in found)} - {keep}):
            if re.fullmatch(rf"{name}(-\d{{13}})?", each):
                yield "sagemaker", f"delete_{kind}", {f"{key}Name": each}


def call(service, operation, **parameters):
    """What is to be deleted or waited for may be gone already, which gives an empty answer."""
    client = client_of(service)
    try:
        if client.can_paginate(operation):
            return client.get_paginator(operation).paginate(**parameters).build_full_result()
        return getattr(client, operation)(**parameters)
    except ClientError as error:
        may_be_gone = operation.startswith(("delete", "deregister", "describe_inference"))
        if may_be_gone and re.search("Could not find|No scalable target", str(error)):
            return {}
        raise


def wait(operation, parameters):
    """Print the status of an endpoint or a component until its change has ended."""
    verb, _, kind = operation.partition("_")
    key, began = kind.title().replace("_", ""), time.monotonic()
    name = {f"{key}Name": parameters[f"{key}Name"]}
    while found := call("sagemaker", f"describe_{kind}", **name):
        status = found[f"{key}Status"]
        print(f"{time.monotonic() - began:5.0f} s  {status}", flush=True)
        if status not in ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting"):
            # After a failed update, the earlier version is in service again.
            is_serving = status == "InService" and verb != "delete"
            if is_serving and version_of(parameters) in (None, version_of(found)):
                return
            raise RuntimeError(f"{operation} failed: {found.get('FailureReason', status)}")
        time.sleep(POLL_SECONDS)


def version_of(fields):
    """An adapter has none."""
    return fields.get("EndpointConfigName") or fields["Specification"].get("ModelName")


def main(arguments=None):
    options, failures = parse(arguments), []

    def attempt(service, operation, **parameters):
        """A deletion carries on past a failure, so that no instance is left running."""
        try:
            return call(service, operation, **parameters)
        except ClientError as error:
            if not options.delete:
                raise
            failures.append(str(error))
            return None

    def look_up(operation, **parameters):
        return {} if options.dry_run else attempt("sagemaker", operation, **parameters) or {}

    calls = deletion(options.name, look_up) if options.delete else deployment(options, look_up)
    if options.dry_run:
        keys = ("service", "operation", "parameters")
        print(json.dumps([dict(zip(keys, each, strict=True)) for each in calls], indent=2))
        return
    try:
        for service, operation, parameters in calls:
            print(operation, flush=True)
            is_slow = re.search("_component|(create|update)_endpoint$", operation)
            if attempt(service, operation, **parameters) and is_slow:
                wait(operation, parameters)
    except (BotoCoreError, ClientError, RuntimeError) as error:
        failures.append(str(error))
    if failures:
        name = options.name
        group = f"InferenceComponents/{name}-base" if options.adapter else f"Endpoints/{name}"
        logs = f"The gateway logs to CloudWatch, under /aws/sagemaker/{group}"
        remedy = f"--name {name} --delete removes whatever has that name."
        again = "Mend that and run --update again, which also restores any autoscaling."
        sys.exit("\n".join([*failures, logs, again if options.update else remedy]))


if __name__ == "__main__":
    main()
