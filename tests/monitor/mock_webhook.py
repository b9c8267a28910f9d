"""A webhook on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Webhook(ThreadingHTTPServer):
    """Answers with `status` once `is_awake` is set, and keeps the bodies that it has taken."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://bot:s%40fe@127.0.0.1:{self.server_port}/hooks/sword-fish"
        self.status, self.is_awake, self.calls, self.bodies = 200, threading.Event(), [], []
        self.is_awake.set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def told(self):
        return sorted((each["kind"], each["subject"], each["event"]) for each in self.bodies)

    def close(self):
        self.is_awake.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.path, self.headers["Authorization"]))
        self.server.is_awake.wait()
        if (status := self.server.status) == 200:
            self.server.bodies.append(body)
        self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: 0\r\nan odd header\r\n\r\n" % status)

    def log_message(self, *_):
        pass
