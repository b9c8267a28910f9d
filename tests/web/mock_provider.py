"""An identity provider on loopback: its discovery document, its keys, and tokens signed with them."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.issuer = f"http://127.0.0.1:{self.server_port}/"
        self.keys = {"old": (rsa.generate_private_key(65537, 2048), "RS256"), "shared": (b"published" * 4, "HS256")}
        self.keys["new"] = ec.generate_private_key(ec.SECP256R1()), "ES256"
        self.published, self.is_up, self.fetches = ["old", "shared"], True, 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def token(self, key="old", kid=None, **claims):
        claims = {"iss": self.issuer, "aud": ["account", "rollhouse"], "exp": time.time() + 600} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(claims, *self.keys[key], headers={"kid": kid or key})

    def jwk(self, id):
        key, algorithm = self.keys[id]
        public = key if algorithm == "HS256" else key.public_key()
        return jwt.get_algorithm_by_name(algorithm).to_jwk(public, as_dict=True) | {"kid": id}

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider = self.server
        provider.fetches += self.path == "/keys"
        pages = {
            "/.well-known/openid-configuration": {"issuer": provider.issuer, "jwks_uri": f"{provider.issuer}keys"},
            "/keys": {"keys": list(map(provider.jwk, provider.published))},
        }
        self.send_response(200 if provider.is_up else 502)
        self.end_headers()
        self.wfile.write(json.dumps(pages[self.path]).encode())

    def log_message(self, *_):
        pass
