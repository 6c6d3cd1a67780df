"""Users, their passwords and their permissions."""

import sys
import time
from collections.abc import Iterator
from typing import Any

from leveret.broker.cli.ctl.api import HttpError
from leveret.broker.cli.ctl.call import Call, Topic, json_object, piped_text
from leveret.broker.cli.ctl.failure import BAD_DATA, OTHER, UNAVAILABLE, USAGE, Failure
from leveret.broker.cli.ctl.tables import compact

topic = Topic("Users and permissions")
command = topic.command

_RIGHTS = ("configure", "write", "read")
_TOPIC_RIGHTS = ("exchange", "write", "read")
_LIMITS = ("max-connections", "max-channels")


def _password(given: str | None) -> str:
    if given is not None:
        return given
    if sys.stdin.isatty():
        import getpass

        try:
            password = getpass.getpass()
        except EOFError:
            password = ""
    else:
        # Spaces around it are dropped, as by rabbitmqctl.
        password = next(filter(None, map(str.strip, piped_text())), "")
    if not password:
        raise Failure(USAGE, "the password is neither an argument nor on standard input")
    return password


def _change(call: Call, name: str, **changes: object) -> None:
    """RabbitMQ's API clears whatever a request leaves out."""
    user = call.existing_user(name)
    kept = ["tags"] if "password" in changes else ["tags", "password_hash", "hashing_algorithm"]
    call.api.put("users", name, body={key: user[key] for key in kept} | changes)


@command(
    "add_user USER [PASSWORD] [--pre-hashed-password]",
    "Add a user; the password may come from standard input",
)
def add_user(call: Call, name: str, password: str | None = None) -> None:
    secret = _password(password)
    call.banner(f'Adding user "{name}" ...')
    if call.api.find("users", name) is not None:
        raise Failure(OTHER, f'User "{name}" already exists')
    hashed = "pre-hashed-password" in call.options or not secret
    call.api.put(
        "users", name, body={"password_hash" if hashed else "password": secret, "tags": ""}
    )
    call.banner(
        "Done. Don't forget to grant the user permissions to some virtual hosts! "
        "See 'leveret ctl help set_permissions' to learn more."
    )


@command("delete_user USER", "Delete a user, and close their connections")
def delete_user(call: Call, name: str) -> None:
    call.banner(f'Deleting user "{name}" ...')
    call.existing_user(name)
    call.api.delete("users", name)


@command(
    "change_password USER [PASSWORD] [--overlap SECONDS]",
    "Change a user's password; the last one goes on working during the overlap",
)
def change_password(call: Call, name: str, password: str | None = None) -> None:
    secret, seconds = _password(password), call.number("overlap", 0)
    call.banner(f'Changing password for user "{name}" ...')
    if seconds:
        _set_overlap(call, name, seconds, password=secret)
    else:
        _change(call, name, password=secret)


def _set_overlap(call: Call, name: str, seconds: int, **changes: object) -> None:
    """RabbitMQ has no PATCH here, so it cannot take this for a plain change of the password."""
    call.existing_user(name)
    call.api.patch("users", name, body={"overlap_seconds": seconds, **changes})


@command("clear_old_password USER", "End the overlap of a changed password now")
def clear_old_password(call: Call, name: str) -> None:
    call.banner(f'Clearing the old password of user "{name}" ...')
    _set_overlap(call, name, 0)


@command("clear_password USER", "Bar a user from logging in by password")
def clear_password(call: Call, name: str) -> None:
    call.banner(f'Clearing password for user "{name}" ...')
    _change(call, name, password_hash="")


@command("authenticate_user USER [PASSWORD]", "Check a password")
def authenticate_user(call: Call, name: str, password: str | None = None) -> None:
    secret = _password(password)
    call.banner(f'Authenticating user "{name}" ...')
    call.api.get("whoami")  # A refusal of our own login must not pass for the user's.
    try:
        call.api.post("authenticate", body={"username": name, "password": secret})
    except HttpError as refusal:
        if refusal.http_status != 401:
            raise
        raise Failure(BAD_DATA, f'failed to authenticate user "{name}"', refusal.reason) from None
    call.say("Success")


@command(
    "try_login USER [PASSWORD] [--vhost VHOST] [--queue NAME] [--exchange NAME] "
    "[--routing-key KEY] [--client-id ID] [--address IP] [--http] [--certificate]",
    "Say which login back end accepts a user, what it grants, and why not",
)
def try_login(call: Call, name: str, password: str | None = None) -> None:
    given = ("queue", "exchange", "routing-key", "client-id", "address")
    body: dict[str, object] = {key.replace("-", "_"): call.options.get(key) for key in given}
    body |= {"username": name, "vhost": call.vhost, "http": "http" in call.options}
    body["password"] = None if "certificate" in call.options else _password(password)
    call.banner(f'Trying a login as "{name}" ...')
    found = call.api.post("logins", "try", body=body)
    lines = [
        f"{each['backend']}: {'failed' if each['is_outage'] else 'refused'}: {each['reason']}"
        for each in found["refusals"]
    ]
    if found["accepted"]:
        lines += _granted(found)
    call.say(*lines, **found)
    if not found["accepted"]:
        raise Failure(BAD_DATA, f"the login was refused: {found['reason']}")
    if not all(each["allowed"] for each in found["checks"][:1]):
        raise Failure(BAD_DATA, f'the user may not enter vhost "{call.vhost}"')


def _granted(found: dict[str, Any]) -> Iterator[str]:
    yield f'{found["backend"]}: accepted as "{found["name"]}"'
    yield f"tags: {', '.join(found['tags']) or 'none'}"
    if found["expires_at"] is not None:
        yield time.strftime(
            "expires: %Y-%m-%d %H:%M:%S UTC", time.gmtime(found["expires_at"] / 1000)
        )
    for each in found["rights"]:
        yield from (f"rights from {each['backend']}: {line}" for line in each["grants"] or ["none"])
    for each in found["checks"]:
        yield f"{each['check']}: " + (
            "allowed" if each["allowed"] else f"refused: {each['reason']}"
        )


@command("clear_auth_backend_cache", "Forget the answers in the cache of the login back ends")
def clear_auth_backend_cache(call: Call) -> None:
    call.banner("Clearing the cache of the login back ends ...")
    call.api.delete("logins", "cache")


@command("hash_password [PASSWORD]", "Hash a password for a definitions file; needs no broker")
def hash_password(call: Call, password: str | None = None) -> None:
    from leveret.broker.access import passwords

    secret = _password(password).encode(errors="surrogateescape")
    call.banner("Will hash provided password")
    call.say(passwords.hash_password(secret, "sha256"))


@command("set_user_tags USER [TAG...]", "Replace a user's tags")
def set_user_tags(call: Call, name: str, *tags: str) -> None:
    call.banner(f'Setting tags for user "{name}" to [{", ".join(tags)}] ...')
    _change(call, name, tags=",".join(tags))


@command("list_users", "List users and their tags")
def list_users(call: Call) -> None:
    call.banner("Listing users ...")
    users = call.api.get("users")
    call.table(("user", "tags"), ({"user": user["name"], "tags": user["tags"]} for user in users))


@command(
    "set_permissions USER CONFIGURE WRITE READ [--vhost VHOST]",
    "Set the patterns of what a user may use in a virtual host",
)
def set_permissions(call: Call, name: str, *patterns: str) -> None:
    call.banner(f'Setting permissions for user "{name}" in vhost "{call.vhost}" ...')
    call.existing_user(name)
    call.api.put("permissions", call.vhost, name, body=dict(zip(_RIGHTS, patterns, strict=True)))


@command("set_permissions_globally USER CONFIGURE WRITE READ", "Set them in every virtual host")
def set_permissions_globally(call: Call, name: str, *patterns: str) -> None:
    call.banner(f'Setting permissions for user "{name}" in all virtual hosts ...')
    call.existing_user(name)
    rights = dict(zip(_RIGHTS, patterns, strict=True))
    for vhost in call.api.get("vhosts"):
        call.api.put("permissions", vhost["name"], name, body=rights)


@command("clear_permissions USER [--vhost VHOST]", "Shut a user out of a virtual host")
def clear_permissions(call: Call, name: str) -> None:
    call.banner(f'Clearing permissions for user "{name}" in vhost "{call.vhost}" ...')
    call.existing_user(name)
    if any(entry["user"] == name for entry in call.api.get("vhosts", call.vhost, "permissions")):
        call.api.delete("permissions", call.vhost, name)


@command("list_permissions [--vhost VHOST]", "List the permissions in a virtual host")
def list_permissions(call: Call) -> None:
    call.banner(f'Listing permissions for vhost "{call.vhost}" ...')
    call.table(("user", *_RIGHTS), call.api.get("vhosts", call.vhost, "permissions"))


@command("list_user_permissions USER", "List a user's permissions")
def list_user_permissions(call: Call, name: str) -> None:
    call.banner(f'Listing permissions for user "{name}" ...')
    call.existing_user(name)
    call.table(("vhost", *_RIGHTS), call.api.get("users", name, "permissions"))


@command(
    "set_topic_permissions USER EXCHANGE WRITE READ [--vhost VHOST]",
    "Set the patterns of the keys that a user may use on a topic exchange",
)
def set_topic_permissions(call: Call, name: str, exchange: str, write: str, read: str) -> None:
    call.banner(
        f'Setting topic permissions on "{exchange}" for user "{name}" in vhost "{call.vhost}" ...'
    )
    call.existing_user(name)
    rights = {"exchange": exchange, "write": write, "read": read}
    call.api.put("topic-permissions", call.vhost, name, body=rights)


@command(
    "clear_topic_permissions USER [EXCHANGE] [--vhost VHOST]", "Remove a user's topic permissions"
)
def clear_topic_permissions(call: Call, name: str, exchange: str = "") -> None:
    which = f' on "{exchange}"' if exchange else ""
    call.banner(f'Clearing topic permissions{which} for user "{name}" in vhost "{call.vhost}" ...')
    call.existing_user(name)
    entries = call.api.get("vhosts", call.vhost, "topic-permissions")
    if any(entry["user"] == name and exchange in ("", entry["exchange"]) for entry in entries):
        call.api.delete("topic-permissions", call.vhost, name, *filter(None, [exchange]))


@command("list_topic_permissions [--vhost VHOST]", "List the topic permissions in a virtual host")
def list_topic_permissions(call: Call) -> None:
    call.banner(f'Listing topic permissions for vhost "{call.vhost}" ...')
    call.table(("user", *_TOPIC_RIGHTS), call.api.get("vhosts", call.vhost, "topic-permissions"))


@command("list_user_topic_permissions USER", "List a user's topic permissions")
def list_user_topic_permissions(call: Call, name: str) -> None:
    call.banner(f'Listing topic permissions for user "{name}" ...')
    call.existing_user(name)
    call.table(("vhost", *_TOPIC_RIGHTS), call.api.get("users", name, "topic-permissions"))


def checked_limits(definition: str, known: tuple[str, ...]) -> dict[str, int]:
    """Each limit takes a request of its own, so all are checked before the first."""
    limits = json_object(definition, "the limits")
    for name, value in limits.items():
        if name not in known or type(value) is not int:
            raise Failure(
                UNAVAILABLE, f"Bad limit '{name}': give {' or '.join(known)}, and a whole number"
            )
    return limits


@command("set_user_limits USER JSON", "Set a user's max-connections or max-channels")
def set_user_limits(call: Call, name: str, definition: str) -> None:
    call.banner(f'Setting user limits to "{definition}" for user "{name}" ...')
    call.existing_user(name)
    for limit, value in checked_limits(definition, _LIMITS).items():
        call.api.put("user-limits", name, limit, body={"value": value})


@command("clear_user_limits USER LIMIT", "Remove one of a user's limits, or 'all'")
def clear_user_limits(call: Call, name: str, which: str) -> None:
    if which not in (*_LIMITS, "all"):
        raise Failure(USAGE, f"the limit must be {', '.join(_LIMITS)} or all")
    what = "all limits" if which == "all" else f'"{which}" limit'
    call.banner(f'Clearing {what} for user "{name}" ...')
    for limit in call.existing_user(name)["limits"]:
        if which in (limit, "all"):
            call.api.delete("user-limits", name, limit)


@command("list_user_limits [--user USER] [--global]", "List one user's limits, or everyone's")
def list_user_limits(call: Call) -> None:
    if "global" in call.options:
        call.banner("Listing limits for all users ...")
        entries = call.api.get("user-limits")
        rows = ({"user": entry["user"], "limits": compact(entry["value"])} for entry in entries)
        call.table(("user", "limits"), rows)
        return
    name = call.options.get("user", "guest")
    call.banner(f'Listing limits for user "{name}" ...')
    call.document(call.existing_user(name)["limits"])
