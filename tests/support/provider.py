"""A small OAuth 2 provider on loopback, which a test can make slow, broken or hostile."""

import base64
import hashlib
import json
import secrets
import ssl
import threading
import time
from collections import Counter
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.support.certificates import Authority
from tests.support.web import Handler, WebServer

EVERYTHING = ("configure:*/*", "write:*/*/*", "read:*/*/*")
ADMINISTRATOR = (*EVERYTHING, "tag:administrator")


class Key:
    def __init__(self, name, algorithm="ES256"):
        self.name, self.algorithm = name, algorithm
        if algorithm == "ES256":
            self.private = ec.generate_private_key(ec.SECP256R1())
        else:
            self.private = rsa.generate_private_key(65537, 2048)

    @property
    def jwk(self):
        writer = jwt.get_algorithm_by_name(self.algorithm)
        return writer.to_jwk(self.private.public_key(), as_dict=True) | {"kid": self.name}

    @property
    def pem(self):
        form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        return self.private.public_key().public_bytes(*form).decode()

    def token(self, scopes=EVERYTHING, seconds=3600, **claims):
        """A claim that is None is left out. The scopes get the usual prefix."""
        usual = {"aud": "rabbitmq", "sub": "ann", "exp": int(time.time()) + seconds}
        usual["scope"] = [f"rabbitmq.{scope}" for scope in scopes]
        payload = {name: value for name, value in (usual | claims).items() if value is not None}
        headers = {"kid": self.name} if self.name else {}
        return jwt.PyJWS().encode(
            json.dumps(payload).encode(), self.private, self.algorithm, headers
        )


class _Handler(Handler):
    def do_GET(self):
        provider, url = self.server.provider, urlsplit(self.path)
        body = self.read_body().decode()
        name = url.path.rpartition("/")[2].replace("-", "_")
        provider.requests[name] += 1
        provider.last[name] = fields = dict(parse_qsl(body or url.query))
        provider.answers.wait()
        serve = getattr(provider, f"serve_{name}", lambda _: (404, {}))
        status, answer = provider.failure or serve(fields)
        self.send_response(status)
        if status == 302:
            self.send_header("Location", answer)
        is_page = isinstance(answer, str)
        data = answer.encode() if is_page else json.dumps(answer).encode()
        self.send_header("Content-Type", "text/html" if is_page else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET


class Provider:
    """Its login page lets everybody in at once, as `user`."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        Authority(folder).issue("server", "/CN=localhost", "DNS:localhost")
        self.folder = folder
        self.keys = [Key("first")]
        self.requests, self.last = Counter(), {}
        self.failure = None  # A status and a body, in place of every answer.
        self.answers = threading.Event()
        self.answers.set()
        self.user = {"scopes": ADMINISTRATOR}
        self.codes, self.refresh_tokens, self.issued = {}, set(), []
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(folder / "server.pem", folder / "server.key")
        self._server = WebServer(_Handler, self.tls)
        self._server.provider = self
        self.issuer = f"https://localhost:{self._server.server_port}/realm"

    def __enter__(self):
        self._server.__enter__()
        return self

    def __exit__(self, *_):
        self.answers.set()
        self._server.__exit__()

    @property
    def config(self):
        return (
            "auth_backends.1 = internal\nauth_backends.2 = rabbit_auth_backend_oauth2\n"
            f"auth_oauth2.resource_server_id = rabbitmq\nauth_oauth2.issuer = {self.issuer}\n"
            f"auth_oauth2.https.cacertfile = {self.folder / 'ca.pem'}\n"
        )

    def token(self, *arguments, key=None, **claims):
        self.issued.append(
            (key or self.keys[-1]).token(*arguments, **{"iss": self.issuer} | claims)
        )
        return self.issued[-1]

    def leaked_into(self, text):
        return [token for token in self.issued if token[-40:] in text]

    def serve_openid_configuration(self, _):
        names = ("authorization", "token", "end_session")
        endpoints = {f"{name}_endpoint": f"{self.issuer}/{name}" for name in names}
        return 200, {"issuer": self.issuer, "jwks_uri": f"{self.issuer}/jwks", **endpoints}

    def serve_jwks(self, _):
        return 200, {"keys": [key.jwk for key in self.keys]}

    def serve_authorization(self, fields):
        assert fields["code_challenge_method"] == "S256"
        self.codes[code := secrets.token_urlsafe()] = (
            fields["code_challenge"],
            fields["redirect_uri"],
        )
        return (
            302,
            f"{fields['redirect_uri']}?{urlencode({'code': code, 'state': fields['state']})}",
        )

    def serve_token(self, fields):
        """A code and a refresh token each count once."""
        if fields["grant_type"] == "refresh_token":
            is_valid = fields["refresh_token"] in self.refresh_tokens
            self.refresh_tokens.discard(fields["refresh_token"])
        else:
            digest = hashlib.sha256(fields["code_verifier"].encode()).digest()
            challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
            is_valid = self.codes.pop(fields["code"], None) == (challenge, fields["redirect_uri"])
        if not is_valid:
            return 400, {"error": "invalid_grant", "error_description": str(fields)}
        self.refresh_tokens.add(refresh := secrets.token_urlsafe())
        self.issued.append(refresh)
        return 200, {"access_token": self.token(**self.user), "refresh_token": refresh}

    def serve_end_session(self, fields):
        self.refresh_tokens.clear()
        return 302, fields["post_logout_redirect_uri"]

    def serve_portal(self, fields):
        """A page that posts a token to the console."""
        hidden = f'<input type=hidden name=access_token value="{self.token(**self.user)}">'
        return 200, f'<form method=post action="{self.console}/login">{hidden}<button>Go</button>'
