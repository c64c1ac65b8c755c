"""A webhook receiver on loopback."""

import base64
import hashlib
import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.servers import LOOPBACK

KEY = bytes(range(32))


class Receiver(ThreadingHTTPServer):
    """Answers with `statuses` in turn, then with 204. `calls` holds each (path, headers, body)."""

    def __init__(self, *statuses):
        super().__init__((LOOPBACK, 0), _Handler)
        self.statuses, self.calls = list(statuses), []
        self.url = f"http://{LOOPBACK}:{self.server_port}/hook"
        self.settings = {
            "BRAINSIEVE_WEBHOOK_URLS": self.url,
            "BRAINSIEVE_WEBHOOK_SECRET": f"whsec_{base64.b64encode(KEY).decode()}",
        }

    def events(self):
        """The type and id in each call, whose signature must be right."""
        found = []
        for _, headers, body in self.calls:
            signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.{body.decode()}"
            expected = base64.b64encode(hmac.new(KEY, signed.encode(), hashlib.sha256).digest()).decode()
            assert headers["webhook-signature"] == f"v1,{expected}"
            event = json.loads(body)
            found.append((event["type"], event["data"]["id"]))
        return found

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.calls.append((self.path, self.headers, body))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
