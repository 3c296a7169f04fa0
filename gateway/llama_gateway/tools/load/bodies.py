"""Read a user's own requests from a file of JSON Lines."""

import argparse
from pathlib import Path

from llama_gateway.api.body import lines
from llama_gateway.api.body.documents import parse
from llama_gateway.api.body.text import inflate, to_utf8
from llama_gateway.errors import GatewayError
from llama_gateway.tools.load.prompts import Body


def read_bodies(path: str) -> list[Body]:
    """An argparse type. It takes every file that the gateway would take as a batch."""
    bodies: list[Body] = []
    where = path
    try:
        for record in lines.split(to_utf8(inflate(Path(path).read_bytes(), ""), "")):
            where = f"record {len(bodies) + 1} of {path}"
            body, _ = parse(record)
            if not isinstance(body, dict):
                raise argparse.ArgumentTypeError(f"{where} is no JSON object. Write one a line.")
            # OpenAI's batch files wrap each request.
            bodies.append(body["body"] if isinstance(body.get("body"), dict) else body)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except GatewayError as error:
        raise argparse.ArgumentTypeError(f"cannot read {where}: {error}") from None
    if not bodies:
        raise argparse.ArgumentTypeError(f"{path} is empty. Write one JSON object a line.")
    return bodies
