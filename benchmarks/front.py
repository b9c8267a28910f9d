"""Just enough of ClickHouse's HTTP interface, over chDB, for clickhouse-connect to insert."""

import tempfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit


def serve(folder, schema, ports):
    from chdb import session

    engine = session.Session(str(folder))
    engine.query(f"SET async_insert = 0; {schema}")

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            query = parse_qs(urlsplit(self.path).query).get("query", [""])[0].encode()
            text = b"\n".join(filter(None, [query, self.read_body()]))
            if text.startswith(b"INSERT"):
                statement, _, rows = text.partition(b" FORMAT Native\n")
                with tempfile.NamedTemporaryFile() as file:
                    file.write(rows)
                    file.flush()
                    output = engine.query(f"{statement.decode()} FROM INFILE '{file.name}' FORMAT Native").bytes()
            else:
                output = engine.query(text.decode(), "TabSeparated").bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(output)))
            self.end_headers()
            self.wfile.write(output)

        do_GET = do_POST

        def read_body(self):
            if self.headers.get("Transfer-Encoding") != "chunked":
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
            return b"".join(chunks)

        def log_message(self, *args):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    ports.put(server.server_port)
    server.serve_forever()
