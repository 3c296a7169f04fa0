"""The KServe example's arguments, probes and scaling query, on the real engine."""

import re
from pathlib import Path

import yaml

from tests.support.gateway import free_port, running_gateway, wait_for
from tests.support.real_models import chat_model

EXAMPLE = Path(__file__).parents[2] / "examples/kserve"


def test_no_probe_acts_on_a_restart_of_a_few_minutes():
    [container] = yaml.safe_load((EXAMPLE / "runtime.yaml").read_text())["spec"]["containers"]
    assert "livenessProbe" not in container
    for probe in (container["startupProbe"], container["readinessProbe"]):
        assert probe["periodSeconds"] * probe["failureThreshold"] >= 300
        assert probe["timeoutSeconds"] >= 5


def test_the_manifests_run(tmp_path):
    [container] = yaml.safe_load((EXAMPLE / "runtime.yaml").read_text())["spec"]["containers"]
    service = yaml.safe_load((EXAMPLE / "service.yaml").read_text())
    predictor = service["spec"]["predictor"]
    (tmp_path / "any-name.gguf").symlink_to(chat_model())
    port = free_port()
    here = {"/mnt/models": tmp_path, "8080": port, "{{.Name}}": service["metadata"]["name"]}
    arguments = [here.get(word, word) for word in container["args"] + predictor["model"]["args"]]

    env = {"SAGEMAKER_BIND_TO_PORT": "", "SM_LLAMA_CPP_THREADS": "1"}
    with running_gateway(*arguments, env=env, ready=False) as gateway:
        gateway.port = port
        gateway.wait_ready()
        for probe in ("startupProbe", "readinessProbe"):
            assert gateway.get(container[probe]["httpGet"]["path"]).status == 200
        assert gateway.get("/v1/models").json()["data"][0]["id"] == "smollm2"

        scaling = predictor["autoScaling"]["metrics"][0]["external"]
        waiting, running = re.findall(r"llama_gateway_\w+", scaling["metric"]["query"])
        endless = {"max_tokens": 1500, "ignore_eos": True}
        callers = [
            gateway.send("POST", "/v1/completions", {"prompt": str(number), **endless})
            for number in range(int(scaling["target"]["value"]))
        ]
        wait_for(
            lambda: (gateway.metric(running), gateway.metric(waiting)) == (4, 2),
            "the query's metrics to count four running and two waiting",
        )
        for caller in callers:
            caller.close()
