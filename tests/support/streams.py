"""Read answers off the wire, keeping the difference between a whole stream and a cut one."""

import http.client
import json
from dataclasses import dataclass


@dataclass
class Stream:
    status: int
    raw: bytes
    whole: bool  # the last HTTP chunk came

    @property
    def records(self):
        lines = [line[6:] for line in self.raw.splitlines() if line.startswith(b"data: {")]
        return [json.loads(line) for line in lines]

    @property
    def error(self):
        return (self.records or [json.loads(self.raw)])[-1].get("error")


def finish(connection, response=None):
    """Read what is left of a request begun with `Gateway.send`."""
    try:
        response = response or connection.getresponse()
        return Stream(response.status, response.read(), True)
    except http.client.IncompleteRead as cut:
        return Stream(response.status, cut.partial, False)
    finally:
        connection.close()


def request_lines(gateway):
    """The request log as far as it is written, by id."""
    whole = gateway.written_log.split("\n")[:-1]
    lines = (json.loads(line) for line in whole if line.startswith('{"'))
    return {line["id"]: line for line in lines}
