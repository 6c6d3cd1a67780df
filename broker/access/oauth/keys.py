"""The keys that tokens are signed with, read from PEM or from JSON Web Keys."""

import base64
import json
from typing import Any, NamedTuple

import jwt
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

_RSA = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
_HMAC = ("HS256", "HS384", "HS512")
_BY_CURVE = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}
# UAA and some other providers write Java's names.
_JAVA_NAMES = {
    **{f"HMACSHA{bits}": f"HS{bits}" for bits in (256, 384, 512)},
    **{f"SHA{bits}withRSA": f"RS{bits}" for bits in (256, 384, 512)},
}


class SigningKey(NamedTuple):
    """The algorithms follow from the key, so a token cannot pass a public key off as a secret."""

    material: Any
    algorithms: tuple[str, ...]

    def __repr__(self) -> str:
        return f"a key for {', '.join(self.algorithms)}"


def _signing_key(material: object, algorithm: object = None) -> SigningKey:
    algorithms: tuple[str, ...] = ()
    if isinstance(material, rsa.RSAPublicKey):
        algorithms = _RSA
    elif isinstance(material, ec.EllipticCurvePublicKey) and material.curve.name in _BY_CURVE:
        algorithms = (_BY_CURVE[material.curve.name],)
    elif isinstance(material, ed25519.Ed25519PublicKey | ed448.Ed448PublicKey):
        algorithms = ("EdDSA",)
    elif isinstance(material, bytes) and material:
        algorithms = _HMAC
    if algorithm is not None:
        algorithms = tuple(a for a in algorithms if a == _JAVA_NAMES.get(str(algorithm), algorithm))
    if not algorithms:
        raise ValueError("it is not a public key or a secret that signs with a known algorithm")
    return SigningKey(material, algorithms)


def from_pem(pem: bytes) -> SigningKey:
    """A public key, a certificate or a private key. Raises ValueError."""
    try:
        if b"CERTIFICATE-----" in pem:
            return _signing_key(x509.load_pem_x509_certificate(pem).public_key())
        if b"PRIVATE KEY-----" in pem:
            return _signing_key(serialization.load_pem_private_key(pem, None).public_key())
        return _signing_key(serialization.load_pem_public_key(pem))
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ValueError("it is not an RSA, EC or EdDSA key or certificate in PEM") from None


def from_jwk(jwk: object) -> SigningKey:
    """Raises ValueError, whose text has nothing of the key."""
    if not isinstance(jwk, dict) or jwk.get("use", "sig") != "sig":
        raise ValueError("it is not a JSON Web Key for signatures")
    try:
        if jwk.get("kty") == "MAC":  # UAA's form of a shared secret.
            secret = base64.urlsafe_b64encode(jwk["value"].encode()).decode()
            jwk = {**jwk, "kty": "oct", "k": secret}
        public = {
            name: jwk[name] for name in ("kty", "crv", "n", "e", "x", "y", "k") if name in jwk
        }
        material = jwt.PyJWK(public).key
    except (jwt.PyJWTError, ValueError, TypeError, KeyError, AttributeError):
        raise ValueError("it is not a valid JSON Web Key") from None
    return _signing_key(material, jwk.get("alg"))


def from_text(text: str) -> SigningKey:
    """As the configuration has it: PEM, or a JSON Web Key. Raises ValueError."""
    if not text.lstrip().startswith("{"):
        return from_pem(text.encode())
    try:
        jwk = json.loads(text)
    except ValueError:
        raise ValueError("it is not valid JSON") from None
    return from_jwk(jwk)


def from_key_set(document: dict[str, Any]) -> dict[str | None, SigningKey]:
    """By `kid`. A set also has keys for encryption, and whoever can fetch it knows its secrets."""
    keys: dict[str | None, SigningKey] = {}
    listed = document.get("keys")
    for jwk in listed if isinstance(listed, list) else ():
        try:
            key = from_jwk(jwk)
        except ValueError:
            continue
        if not isinstance(key.material, bytes) and isinstance(kid := jwk.get("kid"), str | None):
            keys[kid] = key
    return keys
