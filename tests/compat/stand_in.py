"""A backend that tells what it received. Run as a script, it listens on a port or a socket."""

import json
import os
import socketserver
import sys
from http.server import BaseHTTPRequestHandler


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path in ("/health", "/ready"):
            self._answer(200 if self.path == os.environ.get("HEALTH", "/health") else 404, [])
        else:
            self.do_POST()

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        received = [f"{self.command} {self.path}", f"key {self.headers['Authorization']}"]
        if self.command == "POST":
            received.append(self.headers.get_content_type())
        if voice := os.environ.get("STAND_IN_VOICE"):
            received.append(f"voice {voice}")
        self._answer(200, received)

    def _answer(self, status, received):
        body = json.dumps({"received": received}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    address = sys.argv[1] if sys.argv[1:] else os.environ["PORT"]
    if address.isdecimal():
        server = socketserver.ThreadingTCPServer(("127.0.0.1", int(address)), Handler)
    else:
        server = socketserver.ThreadingUnixStreamServer(address, Handler)
    server.serve_forever()
