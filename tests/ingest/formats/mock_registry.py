"""A stand-in for Confluent's Schema Registry."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote
from uuid import UUID


class Registry(BaseHTTPRequestHandler):
    """The routes of Confluent's registry that serializers and readers use, with its codes for what is missing."""

    def do_POST(self):
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        subject = unquote(self.path.partition("?")[0].split("/")[2])
        same = (each for each in self.server.schemas if (each["subject"], each["schema"]) == (subject, sent["schema"]))
        is_lookup = "/versions" not in self.path
        self.reply(200, next(same) if is_lookup else register(self.server, subject, **sent))

    def do_GET(self):
        if self.server.failures and (status := self.server.failures.pop()):
            return self.reply(status, {"message": "a proxy's answer"})
        if self.headers["Authorization"] != "Basic " + base64.b64encode(self.server.login).decode():
            return self.reply(401, {"error_code": 401, "message": "Unauthorized"})
        path, _, query = self.path.partition("?")
        match [*map(unquote, path.split("/")[1:])]:
            case ["schemas", "ids", id] if int(id) < 2**31:
                wanted, code = {"id": int(id)}, 40403
            case ["schemas", "guids", guid] if self.server.has_guids:
                wanted, code = {"guid": guid}, 40403
            case ["subjects", subject, "versions", version]:
                wanted, code = {"subject": subject, "version": int(version)}, 40402
            case _:
                return self.reply(404, {"error_code": 404, "message": "HTTP 404 Not Found"})
        for each in self.server.schemas:
            if wanted.items() <= each.items() and (not each.get("deleted") or "deleted=true" in query.lower()):
                return self.reply(200, each)
        return self.reply(404, {"error_code": code, "message": "Not found"})

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


def register(server, subject, schema, **more):
    id, version = len(server.schemas) + 1, 1 + sum(each["subject"] == subject for each in server.schemas)
    text = schema if isinstance(schema, str) else json.dumps(schema)
    server.schemas.append(
        {"id": id, "guid": str(UUID(int=id << 100)), "subject": subject, "version": version, "schema": text, **more}
    )
    return server.schemas[-1]


@contextmanager
def running_registry():
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        server.failures, server.schemas, server.has_guids, server.login = [], [], True, b"me:hunter2"
        server.url = f"http://me:hunter2@127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
