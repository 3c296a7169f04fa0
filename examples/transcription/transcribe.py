"""Transcribe a recording through SageMaker: python transcribe.py ENDPOINT FILE [RUNTIME_URL]"""

import base64
import json
import sys
from pathlib import Path

import boto3

endpoint, recording, *url = sys.argv[1:]
client = boto3.client("sagemaker-runtime", endpoint_url=url[0] if url else None)

# The gateway builds the multipart form that the backend expects from this JSON.
body = {"file": base64.b64encode(Path(recording).read_bytes()).decode(), "temperature": 0}
response = client.invoke_endpoint(
    EndpointName=endpoint,
    ContentType="application/json",
    CustomAttributes="route=/v1/audio/transcriptions",
    Body=json.dumps(body),
)
print(json.load(response["Body"])["text"].strip())
