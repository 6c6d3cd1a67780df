"""Virtual hosts for single tests: copies of one in the loaded definitions."""

import secrets
from typing import Any
from urllib.parse import quote, urlsplit

from leveret.broker.access.principal import Permission
from leveret.broker.controls.reset import empty, loaded_definitions
from leveret.broker.core.settings import Address
from leveret.broker.definitions.importing import Import
from leveret.broker.operations.administration import Administration
from leveret.broker.state.node import Node
from leveret.broker.state.shovels import SHOVEL
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.uris import parse_uri

Object = dict[str, Any]

# A copy's tag, before the name of its original. A reset goes by it, after a restart too.
_COPY_OF = "copy-of:"
_OBJECTS = ("parameters", "policies", "queues", "exchanges", "bindings")
_RIGHTS = ("permissions", "topic_permissions")


def add_copy(node: Node, like: str | None, user: str | None) -> str:
    """Returns its name. `user` gets every right there, unless the definitions give them some."""
    loaded = loaded_definitions(node)
    names = [each["name"] for each in loaded["vhosts"]]
    if like is None:
        used = {item["vhost"] for section in _OBJECTS for item in loaded[section]}
        like = used.pop() if len(used) == 1 else node.settings.default_vhost
    if like not in names:
        raise LookupError(f"the loaded definitions have no vhost {like!r}; they have {names}")
    name = f"test-{secrets.token_hex(8)}"
    document = _copy(node, loaded, like, name)
    with node.turns:
        Import(node, document).at_once()
        if user in node.users and not node.users[user].may_enter(name):
            Administration(node).set_permission(name, user, Permission(".*", ".*", ".*"))
    return name


def amqp_url(scheme: str, login: tuple[str | bytes, ...], address: Address, vhost: str) -> str:
    """`login` has the user and the password, as far as they are known."""
    credentials = ":".join(quote(part, safe="") for part in login) + ("@" if login else "")
    return f"{scheme}://{credentials}{address}/{quote(vhost, safe='')}"


def reset_vhost(node: Node, vhost: VirtualHost) -> None:
    """One that is neither in the definitions nor a copy is left empty. No right is taken away."""
    loaded = loaded_definitions(node)
    originals = [tag.removeprefix(_COPY_OF) for tag in vhost.tags if tag.startswith(_COPY_OF)]
    names = {each["name"] for each in loaded["vhosts"]}
    like = next((name for name in (vhost.name, *originals) if name in names), None)
    with node.turns:
        empty(Administration(node), vhost)
        if like is not None:
            Import(node, _copy(node, loaded, like, vhost.name)).at_once()


def _copy(node: Node, loaded: Object, like: str, name: str) -> Object:
    """A document that defines `name` as the loaded ones define `like`."""
    [metadata] = [each["metadata"] for each in loaded["vhosts"] if each["name"] == like]
    tags = metadata["tags"] + ([] if name == like else [_COPY_OF + like])
    copy: Object = {"vhosts": [{**metadata, "name": name, "tags": tags}]}
    for section in (*_OBJECTS, *_RIGHTS):
        copy[section] = [
            each | {"vhost": name} for each in loaded[section] if each["vhost"] == like
        ]
    for section in _RIGHTS:
        copy[section] = [each for each in copy[section] if each["user"] in node.users]
    for parameter in copy["parameters"]:
        # With no path, a shovel's URI means "/", and an upstream's means its own vhost.
        default = "/" if parameter["component"] == SHOVEL else like
        if name != like and isinstance(value := parameter["value"], dict):
            uris = value.keys() & {"uri", "src-uri", "dest-uri"}
            parameter["value"] = value | {
                key: _redirected(value[key], default, like, name) for key in uris
            }
    return copy


def _redirected(uri: str | list[str], default: str, like: str, name: str) -> object:
    """A link within the original must stay within the copy, or it would take others' messages."""
    if isinstance(uri, list):
        return [_redirected(each, default, like, name) for each in uri]
    parsed, parts = parse_uri(uri, default), urlsplit(uri.strip())
    if parsed.host or parsed.vhost != like:
        return uri
    return f"amqp://{parts.netloc}/{quote(name, safe='')}?{parts.query}".removesuffix("?")
