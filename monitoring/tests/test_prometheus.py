"""The alert rules and the dashboard, with a real Prometheus that scrapes a real gateway."""

import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from tests.support.gateway import free_port, running_gateway, wait_for
from tests.support.real_models import chat_model
from tests.support.streams import finish

FOLDER = Path(__file__).parents[1]
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
[GROUP] = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
TARGETS = {
    f"{panel['title']} {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
# These are the values that Grafana gives the variables while "All" is chosen in each menu.
VARIABLES = {each["name"]: each.get("allValue") for each in DASHBOARD["templating"]["list"]}
VARIABLES |= {"__rate_interval": "10m", "__range": "1h"}
KEY = {"Authorization": "Bearer sesame"}
CHAT = "/v1/chat/completions"
BODY = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "ignore_eos": True}


def program(name):
    assert shutil.which(name), f"Install {name}. On Debian: apt install prometheus"
    return name


def promtool(*arguments, given=None):
    command = [program("promtool"), *arguments]
    result = subprocess.run(command, cwd=FOLDER, input=given, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/api/v1"

    def get(self, path, **parameters):
        address = f"{self._url}/{path}?{urlencode(parameters)}"
        with build_opener(ProxyHandler({})).open(address) as answer:
            return json.load(answer)["data"]

    def query(self, text, **variables):
        return self.get("query", query=fill(text, **variables))["result"]

    def values(self, text, **variables):
        found = (float(each["value"][1]) for each in self.query(text, **variables))
        return list(filter(math.isfinite, found))

    def has_scraped(self):
        with suppress(OSError):
            return self.values("up") == [1]

    def alerts(self):
        return {each["labels"]["alertname"]: each for each in self.get("alerts")["alerts"]}


def fill(text, **variables):
    return re.sub(r"\$(\w+)", lambda found: (VARIABLES | variables)[found[1]], text)


@contextmanager
def running_prometheus(folder, gateway):
    """It runs the shipped configuration, with this gateway's address and key and a quicker pace."""
    config = yaml.safe_load((FOLDER / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    [job] = config["scrape_configs"]
    job["static_configs"][0]["targets"] = [f"127.0.0.1:{gateway.port}"]
    job["authorization"] = {"credentials_file": "key"}
    (folder / "key").write_text("sesame\n")
    (folder / "prometheus.yaml").write_text(yaml.dump(config))
    shutil.copy(FOLDER / "alerts.yaml", folder)
    port = free_port()
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
    command = [program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            prometheus = Prometheus(port)
            wait_for(prometheus.has_scraped, "the first scrape", 120)
            yield prometheus
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """Beside the model, it has a backend whose port is bound but takes no connection."""
    config = tmp_path_factory.mktemp("gateway") / "gateway.toml"
    arguments = ("--threads", 1, "--ctx-size", 512, "--parallel", 1, "--api-key", "sesame")
    env = {"LLAMA_GATEWAY_CONFIG": config, "LLAMA_GATEWAY_QUEUE_SIZE": "1"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        config.write_text(f"[backends.down]\nurl = '{url}'\nroutes = ['/v1/audio/speech']")
        with running_gateway(chat_model(), *arguments, env=env) as running:
            yield running


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, gateway):
    """It has seen answers, exactly one failure, refusals and a crash."""
    with running_prometheus(tmp_path_factory.mktemp("prometheus"), gateway) as running:
        assert running.alerts() == {}
        for _ in range(2):  # A rate needs two scrapes of a series that began with a request.
            calls = [gateway.send("POST", CHAT, BODY, KEY) for _ in range(6)]
            assert {finish(call).status for call in calls} == {200, 429}
            wait_for_scrape(running)
        assert gateway.post("/v1/audio/speech", {"input": "Hello"}, KEY).status == 502
        gateway.engine().kill()
        assert gateway.post(CHAT, BODY, KEY).status == 200
        wait_for_scrape(running)
        yield running


def wait_for_scrape(prometheus):
    [now] = prometheus.values("vector(time())")
    wait_for(lambda: prometheus.values(f"timestamp(up) > {now} and up == 1"), "a scrape", 120)


def test_promtool_accepts_the_configuration_and_its_rules():
    status, output = promtool("check", "config", "--lint-fatal", "prometheus.yaml")
    assert (status, f"{len(GROUP['rules'])} rules found" in output) == (0, True), output


def test_each_alert_fires_when_it_should_and_not_before():
    status, output = promtool("test", "rules", "tests/alerts_test.yaml")
    assert status == 0, output
    cases = (FOLDER / "tests/alerts_test.yaml").read_text()
    assert [each["alert"] for each in GROUP["rules"] if each["alert"] not in cases] == []


def test_promtool_objects_only_to_the_names_of_others(gateway, prometheus):
    _, output = promtool("check", "metrics", given=gateway.get("/metrics", KEY).body.decode())
    lines = output.splitlines()
    assert lines
    assert [each for each in lines if not re.match(r"(llamacpp|vllm):\S+ .*':'", each)] == []


def test_the_manual_names_every_series(gateway, prometheus):
    manual = "".join(page.read_text() for page in (FOLDER.parent / "docs").glob("*.md"))
    names = re.findall(r"# TYPE llama_gateway_(\w+)", gateway.get("/metrics", KEY).body.decode())
    assert names
    assert [each for each in names if not re.search(rf"`(llama_gateway_)?{each}\b", manual)] == []


@pytest.mark.parametrize("name", TARGETS)
def test_each_query_of_the_dashboard_has_data_and_the_labels_of_its_legend(prometheus, name):
    query, legend = TARGETS[name]["expr"], TARGETS[name].get("legendFormat", "")
    assert prometheus.values(query)
    assert prometheus.values(query, job="llama-gateway", backend="main")
    assert not prometheus.query(query, instance="another")
    for series in prometheus.query(query):
        assert set(re.findall(r"{{(\w+)}}", legend)) <= series["metric"].keys()


def test_the_figures_at_the_top_are_right(prometheus):
    expected = {"Models not ready": 0, "Slots busy": 0, "Waiting": 0, "Failed": 1, "Restarts": 1}
    assert {
        name: prometheus.values(TARGETS[f"{name} A"]["expr"])[0] for name in expected
    } == expected


def test_the_menus_of_the_dashboard_are_filled(gateway, prometheus):
    menus = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        menus[variable["name"]] = prometheus.get(
            f"label/{label}/values", **{"match[]": fill(series)}
        )
    address = f"127.0.0.1:{gateway.port}"
    assert menus == {"job": ["llama-gateway"], "instance": [address], "backend": ["down", "main"]}


@pytest.mark.parametrize("rule", GROUP["rules"], ids=lambda rule: rule["alert"])
def test_each_alert_reads_series_that_exist(prometheus, rule):
    without_threshold = re.sub(r" (>|==) [\d.]+", "", rule["expr"])
    assert prometheus.values(without_threshold)


def test_alerts_notice_the_first_failure_the_crash_and_then_the_stop(gateway, prometheus):
    names = {f"LlamaGateway{each}" for each in ("RequestsFail", "EngineRestarted")}
    wait_for(lambda: names <= prometheus.alerts().keys(), "the alerts")
    summary = prometheus.alerts()["LlamaGatewayEngineRestarted"]["annotations"]["summary"]
    assert summary == f"The model main on 127.0.0.1:{gateway.port} was restarted."
    gateway.process.terminate()
    wait_for(lambda: "LlamaGatewayDown" in prometheus.alerts(), "the alert")
