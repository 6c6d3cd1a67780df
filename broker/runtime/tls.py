"""TLS: a listener's context, its handshakes, and the user that a client's certificate names."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Iterator

from leveret.broker.access.subjects import chain_depth, name_in
from leveret.broker.core.settings import Settings, Tls
from leveret.broker.runtime.listeners import ListenError

_VERSIONS = {"tlsv1.2": ssl.TLSVersion.TLSv1_2, "tlsv1.3": ssl.TLSVersion.TLSv1_3}

log = logging.getLogger("leveret.connection")


def make_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.minimum_version = min(_VERSIONS[name] for name in tls.versions)
    context.maximum_version = max(_VERSIONS[name] for name in tls.versions)
    for path in filter(None, (tls.certfile, tls.keyfile, tls.cacertfile)):
        try:
            path.open("rb").close()  # OpenSSL would not say which one it cannot read.
        except OSError as error:
            raise ListenError(f"cannot read TLS file {path}: {error.strerror}") from None
    try:
        # With no password at all, OpenSSL would ask the terminal for one.
        context.load_cert_chain(tls.certfile, tls.keyfile, tls.password)
    except (OSError, ValueError) as error:
        mismatch = getattr(error, "reason", None) == "KEY_VALUES_MISMATCH"
        raise ListenError(
            f"cannot use TLS certificate {tls.certfile} with key {tls.keyfile or tls.certfile}: "
            + ("they are not a pair" if mismatch else "one is not PEM, or the password is wrong")
        ) from None
    if tls.cacertfile:
        try:
            context.load_verify_locations(tls.cacertfile)
        except OSError:
            raise ListenError(f"{tls.cacertfile} holds no PEM certificate") from None
    if tls.verify_peer:
        context.verify_mode = ssl.CERT_REQUIRED if tls.require_certificate else ssl.CERT_OPTIONAL
    if tls.verify_peer and tls.depth is not None:
        _limit_depth(context, tls.depth)
    if tls.ciphers:
        _restrict_ciphers(context, tls)
    return context


def _limit_depth(context: ssl.SSLContext, depth: int) -> None:
    """Python has no setting for it, so the chain is counted as the handshake ends."""
    counted: set[bytes] = set()  # A resumed session has only the certificate, and no chain.

    class DepthLimited(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            certificate = self.getpeercert(binary_form=True)
            if not certificate or (self.session_reused and certificate in counted):
                return
            if (found := chain_depth(self)) is None or found > depth:
                raise ssl.SSLError(0, f"the client's certificate chain is deeper than {depth}")
            counted.add(certificate)

    context.sslobject_class = DepthLimited


def _restrict_ciphers(context: ssl.SSLContext, tls: Tls) -> None:
    """Python can choose among TLS 1.2's ciphers, but must take all of 1.3's or none."""
    modern = {each["name"] for each in context.get_ciphers() if each["protocol"] == "TLSv1.3"}
    older = [name for name in tls.ciphers if not name.startswith("TLS_")]
    if len(older) == len(tls.ciphers):
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    elif not modern <= set(tls.ciphers):
        raise ListenError(f"list all of TLS 1.3's ciphers or none: {', '.join(sorted(modern))}")
    if older:
        try:
            context.set_ciphers(":".join(older))
        except ssl.SSLError:
            raise ListenError(f"OpenSSL has none of the ciphers {', '.join(older)}") from None
    else:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    if context.minimum_version > context.maximum_version:
        raise ListenError(f"none of the listed ciphers is for {' or '.join(tls.versions)}")


def certificate_name(settings: Settings, transport: asyncio.Transport) -> str | None:
    """None unless the client has shown a certificate that was verified."""
    certificate = transport.get_extra_info("peercert")
    if not certificate:
        return None
    source, san_type = settings.certificate_login_from, settings.certificate_san_type
    return name_in(certificate, source, san_type, settings.certificate_san_index)


async def shake_hands(
    client: socket.socket,
    name: str,
    factory: Callable[[], asyncio.Protocol],
    context: ssl.SSLContext,
    timeout_seconds: float,
) -> None:
    """Do the TLS handshake, and then serve the client. `name` is the connection's, for the log."""
    with contextlib.suppress(OSError), handshake_logged(name):
        await asyncio.get_running_loop().connect_accepted_socket(
            factory, client, ssl=context, ssl_handshake_timeout=timeout_seconds
        )


@contextlib.contextmanager
def handshake_logged(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Health checks open the port and leave, many times a minute.
        level = logging.DEBUG if isinstance(error, ConnectionResetError) else logging.WARNING
        why = "it timed out" if isinstance(error, ConnectionAbortedError) else error
        log.log(level, "closed connection %s: the TLS handshake failed: %s", name, why)
        raise
