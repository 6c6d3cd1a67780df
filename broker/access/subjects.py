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


def distinguished_name(subject: Any) -> str:
    """As RFC 4514 writes it, with the last part first."""

    def attribute(key: str, text: str) -> str:
        escaped = re.sub(r'[,+"\\<>;]|^[ #]| \Z', r"\\\g<0>", text)
        escaped = "".join(chr(b) if 32 <= b < 127 else f"\\{b:02X}" for b in escaped.encode())
        return f"{_ATTRIBUTES.get(key, key.upper())}={escaped}"

    return ",".join("+".join(attribute(*pair) for pair in part) for part in reversed(subject))


def chain_depth(session: Any) -> int | None:
    """The authorities between the certificate of a TLS session's peer and the root, if known."""
    # Every Python has the chain here. The public method came with 3.13.
    chain = session._sslobj.get_verified_chain()
    return len(chain) - 2 if chain else None
