"""Piper speaks, and whisper.cpp's server reads the form that the gateway builds from JSON."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from whisper_cpp import whisper_model, whisper_programs

from tests.support.gateway import clean_environ, running_gateway
from tests.support.real_models import chat_model
from tests.support.sagemaker import DUMMY_AWS, boto3_client, local_runtime

EXAMPLES = Path(__file__).parents[1]
SENTENCE = "The weather is cold in the north today."
# This build has no AVX, so it is told the language, and to listen to 8 s instead of 30.
QUICK = '"en", "--audio-ctx", "400", "--threads", "1"'


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """Both examples, in one file."""
    folder = tmp_path_factory.mktemp("audio")
    shutil.copy(EXAMPLES / "speech/piper_server.py", folder)
    (folder / "ggml-tiny.bin").symlink_to(whisper_model())
    texts = [(EXAMPLES / name / "gateway.toml").read_text() for name in ("speech", "transcription")]
    (folder / "gateway.toml").write_text("\n".join(texts).replace('"auto"', QUICK))
    folders = [Path(sys.executable).parent, whisper_programs(), os.environ["PATH"]]
    path = os.pathsep.join(map(str, folders))
    env = {"LLAMA_GATEWAY_CONFIG": str(folder / "gateway.toml"), "PATH": path}
    with running_gateway(chat_model(), "-t", 1, "-c", 256, "-np", 1, env=env) as running:
        yield running


@pytest.fixture(scope="module")
def runtime(gateway):
    with local_runtime(gateway.url) as url:
        yield url


@pytest.fixture(scope="module")
def recording(runtime, tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "weather.wav"
    path.write_bytes(invoke(runtime, "/v1/audio/speech", {"input": SENTENCE}))
    return path


def invoke(runtime, route, body):
    request = {"EndpointName": "any", "ContentType": "application/json", "Body": json.dumps(body)}
    response = boto3_client(runtime).invoke_endpoint(**request, CustomAttributes=f"route={route}")
    return response["Body"].read()


def words(text):
    return re.findall(r"\w+", text.lower())


def test_the_example_gets_the_words_back(runtime, recording):
    command = [sys.executable, EXAMPLES / "transcription/transcribe.py", "any", recording, runtime]
    result = subprocess.run(command, env=clean_environ(**DUMMY_AWS), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert words(result.stdout) == words(SENTENCE)


def test_the_other_fields_reach_whisper_too(runtime, recording):
    file = "data:audio/wav;base64," + base64.b64encode(recording.read_bytes()).decode()
    body = {"file": file, "language": "en", "response_format": "srt", "prompt": None}
    number, times, *text = invoke(runtime, "/v1/audio/transcriptions", body).decode().splitlines()
    assert (number, "-->" in times, words(" ".join(text))) == ("1", True, words(SENTENCE))


def test_the_openai_sdk_uploads_a_form(gateway, recording):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused")
    answer = client.audio.transcriptions.create(model="whisper", file=recording, language="en")
    assert words(answer.text) == words(SENTENCE)
