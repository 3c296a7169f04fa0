"""Settings and sizing, through the installed command and the real engine."""

import json
import os
import shlex
import socket
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import gguf
import numpy as np
import pytest

from llama_supervisor.binary.find import find_engine
from llama_supervisor.binary.probe import probe_engine
from tests.support.conversions import finish
from tests.support.gateway import COMMAND, clean_environ, running_gateway
from tests.support.real_models import chat_model, embedding_model

TEMPLATE = "{% for m in messages %}\nline 'one' \\n $HOME é\n{{ m.content }}{% endfor %}\nlast line"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


def variables(**settings):
    return {f"SM_LLAMA_CPP_{name}": str(value) for name, value in settings.items()}


def run(*arguments, env):
    command = [COMMAND, *map(str, arguments)]
    own = {"LLAMA_GATEWAY_HOST": "127.0.0.1", "SAGEMAKER_BIND_TO_PORT": "0"}
    return subprocess.run(
        command, env=clean_environ(**own | env), capture_output=True, text=True, timeout=120
    )


def engine_path():
    return find_engine(os.environ.get("LLAMA_GATEWAY_ENGINE"), os.environ)


def layout(gateway):
    props = gateway.get("/props").json()
    return props["total_slots"], props["default_generation_settings"]["n_ctx"]


def ask(gateway, headers=None):
    body = {"messages": FRANCE, "max_tokens": 7, "temperature": 0}
    return gateway.post("/invocations", body, headers)


@pytest.fixture(scope="module")
def sagemaker():
    """Each of these settings kills AWS's image or is damaged by it."""
    env = variables(
        MODEL=chat_model(),
        CHAT_TEMPLATE=TEMPLATE,
        FLASH_ATTN="true",
        METRICS=1,
        NGL=0,
        ALIAS="",
        DRAFT_MAX=4,
        NO_MMAP="true",
        SLOTS="false",
        HOST="0.0.0.0",
        CTX_SIZE=512,
        THREADS=1,
    )
    with running_gateway(env=env | {"AIP_MODE": "PREDICTION", "LLAMA_ARG_PORT": "x"}) as gateway:
        yield gateway


def test_a_template_of_several_lines_arrives_whole(sagemaker):
    prompt = sagemaker.post("/apply-template", {"messages": FRANCE}).json()["prompt"]
    assert "line 'one' \\n $HOME é\nWhat is the capital of France?" in prompt
    assert prompt.endswith("last line")


def test_ctx_size_is_the_context_of_each_request(sagemaker):
    assert layout(sagemaker) == (16, 512)
    assert "Each request may use 512 tokens, in 16 slots" in sagemaker.log


def test_false_turns_off_what_is_on_by_default(sagemaker):
    assert "--no-slots" in sagemaker.engine().cmdline()
    assert sagemaker.get("/slots").status == 501


def test_a_renamed_flag_is_translated_with_a_warning(sagemaker):
    assert "--spec-draft-n-max 4" in " ".join(sagemaker.engine().cmdline())
    assert "SM_LLAMA_CPP_DRAFT_MAX has been renamed" in sagemaker.log


def test_the_engine_has_no_port(sagemaker):
    assert sagemaker.engine().net_connections("inet") == []
    assert sagemaker.post("/predict", {"instances": []}).status == 404


def test_kserves_arguments_beat_the_environment_and_the_last_one_wins():
    runtime = "--port 8080 --model /mnt/models/model.gguf --alias mine --ctx-size 2048 --metrics"
    own = ["--model", chat_model(), "--threads", "1", "--ctx-size=1024", "--parallel 4"]
    env = variables(ALIAS="other", CTX_SIZE=64, JINJA="false")
    with running_gateway(*runtime.split(), *own, "--flash-attn", env=env) as gateway:
        answer = ask(gateway).json()
        assert answer["choices"][0]["message"]["content"] == "The capital of France is Paris."
        assert answer["model"] == "mine"
        assert layout(gateway) == (4, 256)
        assert "--no-jinja" in gateway.engine().cmdline()
        assert "DEPRECATED" not in gateway.log


def test_flytes_folders_give_a_draft_that_is_used_and_keys_stay_hidden(tmp_path):
    (tmp_path / "model.gguf").symlink_to(chat_model())
    folders = ["--model-dir", tmp_path, "--draft-model-dir", tmp_path]
    extras = ["--draft-max 16 --draft-min 1 --gpu-layers-draft 99", "-c 256 -t 1"]
    env = {"LLAMA_API_KEY": "secret-one"}
    with running_gateway(*folders, *extras, '--api-key="secret,two"', env=env) as gateway:
        assert ask(gateway).status == 401
        for key in ("secret-one", "secret,two"):
            answer = ask(gateway, {"Authorization": f"Bearer {key}"}).json()
            assert answer["timings"]["draft_n_accepted"] > 0
        assert "secret" not in gateway.log + " ".join(gateway.engine().cmdline())


def write_adapter(path):
    """A LoRA adapter for the chat model that changes nothing."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.zeros((4, 576), np.float32))
    writer.add_tensor("blk.0.attn_q.weight.lora_b", np.zeros((576, 4), np.float32))
    finish(writer)
    return str(path)


def test_a_model_url_with_several_adapters_on_a_shared_cache(tmp_path):
    adapters = [write_adapter(tmp_path / name) for name in ("a.gguf", "b.gguf")]
    handler = partial(SimpleHTTPRequestHandler, directory=chat_model().parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as store:
        Thread(target=store.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{store.server_port}/{chat_model().name}"
        env = variables(MODEL_URL=url, LORA=json.dumps(adapters), KV_UNIFIED="on", PARALLEL=2)
        env["XDG_CACHE_HOME"] = str(tmp_path)
        env["LLAMA_GATEWAY_ENGINE"] = str(engine_path())
        try:
            with running_gateway("-c", "512", "-t", "1", env=env) as gateway:
                assert layout(gateway) == (2, 512)
                assert [each["path"] for each in gateway.get("/lora-adapters").json()] == adapters
                assert "Paris" in ask(gateway).json()["choices"][0]["message"]["content"]
                [download] = tmp_path.glob("**/urls/*.gguf")
                download.unlink()
                gateway.wait_log("has been loaded again")
                assert f"{download} has changed" in gateway.log and download.exists()
        finally:
            store.shutdown()


def test_an_embedding_model_needs_no_flag_and_takes_its_longest_input():
    with running_gateway(embedding_model(), "--threads", "1") as gateway:
        answer = gateway.post("/v1/embeddings", {"input": "cat " * 510}).json()
        assert answer["usage"]["prompt_tokens"] == 512


def test_an_input_beyond_the_engines_default_batch_is_embedded():
    arguments = ["--embeddings", "--pooling", "mean", "--ctx-size", "768", "--threads", "1"]
    with running_gateway(chat_model(), *arguments) as gateway:
        answer = gateway.post("/v1/embeddings", {"input": " cat" * 520}).json()
        assert answer["usage"]["prompt_tokens"] == 520


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ([], variables(CTX_SIZ=1), "Did you mean SM_LLAMA_CPP_CTX_SIZE?"),
        (["--paralel", "2"], {}, "Did you mean --parallel?"),
        ([], variables(CTX_SIZE="4k"), "SM_LLAMA_CPP_CTX_SIZE is '4k'"),
        ([], {"LLAMA_ARG_API_PREFIX": "/a"}, "LLAMA_ARG_API_PREFIX cannot be used"),
    ],
)
def test_a_mistake_stops_the_start_before_the_model_is_looked_for(arguments, env, message):
    done = run("serve", "/no/such/model.gguf", *arguments, env=env)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_plan_gives_the_command_and_its_reasons_without_secrets():
    env = variables(CTX_SIZE=256, API_KEY="secret-key", HF_TOKEN="secret-token")
    done = run("plan", chat_model(), env=env)
    command = shlex.split(done.stdout.partition("Command\n")[2].partition("\n")[0])
    assert command[command.index("--model") + 1] == str(chat_model())
    assert "256 tokens for each slot, as asked by SM_LLAMA_CPP_CTX_SIZE" in done.stdout
    assert "--api-key ***" in done.stdout
    assert "secret" not in done.stdout + done.stderr


def test_the_engines_help_and_features_are_understood():
    path = engine_path()
    engine = probe_engine(path, clean_environ(), None)
    usage = subprocess.check_output([path, "--help"], text=True)
    first_names = {line.split()[0].rstrip(",") for line in usage.splitlines() if line[:1] == "-"}
    assert first_names - {"-----"} == {option.names[0] for option in engine.options}
    assert not any("  " in option.hint for option in engine.options)
    assert engine.options["--jinja"].negation == "--no-jinja"
    assert engine.features


def test_quoted_variables_a_built_in_template_and_two_hosts():
    env = variables(MODEL=chat_model(), CHAT_TEMPLATE="llama3", JINJA="true", CTX_SIZE=256)
    env |= {"OPTION_TGI_COMPAT": "true", "LLAMA_GATEWAY_HOST": "127.0.0.1, 127.0.0.2"}
    quoted = {name: f'"{value}"' for name, value in env.items()}
    with running_gateway("--threads", 1, "--parallel", 1, env=quoted) as gateway:
        prompt = gateway.post("/apply-template", {"messages": FRANCE}).json()["prompt"]
        assert f"user<|end_header_id|>\n\n{FRANCE[0]['content']}<|eot_id|>" in prompt
        body = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
        assert isinstance(gateway.post("/invocations", body).json(), list)
        socket.create_connection(("127.0.0.2", gateway.port)).close()


def test_a_template_that_drops_the_users_message_stops_the_start():
    result = run("serve", chat_model(), "-c", 256, "-np", 1, env=variables(CHAT_TEMPLATE="qwen9"))
    assert result.returncode == 1
    assert "leaves the user's message out of the prompt" in result.stderr
