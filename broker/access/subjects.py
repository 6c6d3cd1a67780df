"""The names in a certificate, written as RabbitMQ writes them."""

import re
from typing import Any

# As RabbitMQ spells them. It puts the others in capitals.
_ATTRIBUTES = {
    "commonName": "CN",
    "countryName": "C",
    "domainComponent": "DC",
    "emailAddress": "EMAILADDRESS",
    "localityName": "L",
    "organizationName": "O",
    "organizationalUnitName": "OU",
    "postalCode": "2.5.4.17",
    "stateOrProvinceName": "ST",
    "streetAddress": "2.5.4.9",
    "surname": "SN",
    "userId": "UID",
}
_SAN_TYPES = {"dns": "DNS", "email": "email", "ip": "IP Address", "uri": "URI"}


def distinguished_name(subject: Any) -> str:
    """As RFC 4514 writes it, with the last part first."""

    def attribute(key: str, text: str) -> str:
        escaped = re.sub(r'[,+"\\<>;]|^[ #]| \Z', r"\\\g<0>", text)
        escaped = "".join(chr(b) if 32 <= b < 127 else f"\\{b:02X}" for b in escaped.encode())
        return f"{_ATTRIBUTES.get(key, key.upper())}={escaped}"

    return ",".join("+".join(attribute(*pair) for pair in part) for part in reversed(subject))


def name_in(certificate: Any, source: str, san_type: str, san_index: int) -> str | None:
    """`source` is a value of `ssl_cert_login_from`."""
    subject = certificate["subject"]
    if source == "common_name":
        return ",".join(text for part in subject for key, text in part if key == "commonName")
    if source == "distinguished_name":
        return distinguished_name(subject)
    wanted = _SAN_TYPES[san_type]
    names: list[str] = [n for kind, n in certificate.get("subjectAltName", ()) if kind == wanted]
    return names[san_index] if san_index < len(names) else None


def chain_depth(session: Any) -> int | None:
    """The authorities between the certificate of a TLS session's peer and the root, if known."""
    # Every Python has the chain here. The public method came with 3.13.
    chain = session._sslobj.get_verified_chain()
    return len(chain) - 2 if chain else None
