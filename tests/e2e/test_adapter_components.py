"""Adapter components: real boto3, through `sagemaker local`, to the real engine."""

import json
import tarfile

from llama_gateway.tools.sagemaker.stream import read_records, text_of
from tests.e2e.test_adapters import BEGINS, SMALL, chat
from tests.support.adapters import FOLDER
from tests.support.gateway import running_gateway
from tests.support.real_models import chat_model
from tests.support.sagemaker import boto3_client, local_runtime


def test_a_component_is_registered_at_its_first_call(tmp_path):
    with tarfile.open(tmp_path / "robot.tar.gz", "w:gz") as archive:
        archive.add(FOLDER / "robot", ".")
    env = {"LLAMA_GATEWAY_ADAPTER_DIR": str(tmp_path), "SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "1"}
    with running_gateway(chat_model(), SMALL, env=env) as gateway:
        with local_runtime(gateway.url, "--adapter", f"robot={tmp_path}/robot.tar.gz") as url:
            client = boto3_client(url)

            def call(component, body, operation=client.invoke_endpoint, **more):
                more |= {"EndpointName": "e", "InferenceComponentName": component}
                return operation(Body=json.dumps(body), **more)

            def content(answer):
                return json.load(answer["Body"])["choices"][0]["message"]["content"]

            stream = call("robot", chat(stream=True), client.invoke_endpoint_with_response_stream)
            records = read_records(event["PayloadPart"]["Bytes"] for event in stream["Body"])
            assert "".join(map(text_of, records)) == BEGINS["robot"]
            assert content(call("base", chat())) == BEGINS["base"]

            system, question = chat()["messages"]
            opened = call("robot", {"messages": [system]}, SessionId="NEW_SESSION")
            session = opened["NewSessionId"].partition(";")[0]
            answer = call("robot", chat(messages=[question]), SessionId=session)
            assert content(answer) == BEGINS["robot"]
        assert gateway.get("/adapters").json() == {"adapters": []}
