"""What can be set for logins by OAuth 2 tokens. A text that is empty has not been set."""

from dataclasses import dataclass, field

from leveret.broker.core.login_settings import ClientTls


@dataclass
class Provider:
    """A server that issues tokens. Each URL that is given here wins over what discovery finds."""

    tls: ClientTls
    discovery_url: str = ""
    issuers: tuple[str, ...] = ()  # What `iss` may be, beside the issuer that discovery finds.
    endpoints: dict[str, str] = field(default_factory=dict)  # By their names in discovery.
    # PEM or a JSON Web Key, by `kid`.
    signing_keys: dict[str, str] = field(default_factory=dict, repr=False)
    default_key: str = ""  # For a token that names none.
    algorithms: tuple[str, ...] = ()  # None stands for all that suit the key.


@dataclass
class ResourceServer:
    """An audience that this broker answers to, and how to read the tokens that are meant for it."""

    id: str
    provider: str  # Its name among the `providers`.
    scope_prefix: str
    type: str = ""  # Of the `authorization_details` that count.
    verifies_audience: bool = True
    requires_expiry: bool = True
    name_claims: tuple[str, ...] = ("sub", "client_id")
    scope_claims: tuple[str, ...] = ()  # Dotted paths, beside `scope`.
    aliases: dict[str, list[str]] = field(default_factory=dict)
    scopes_are_regex: bool = False


@dataclass
class SignOn:
    """A way into the console, for one resource server."""

    id: str
    label: str
    provider_url: str  # As a browser reaches it.
    starts_at_provider: bool  # The provider posts a token to /login, and has no code flow.
    discovery_url: str = ""  # If it is not the provider's own.
    client_id: str = ""
    client_secret: str = field(default="", repr=False)
    scopes: str = ""
    authorization_parameters: dict[str, str] = field(default_factory=dict)
    token_parameters: dict[str, str] = field(default_factory=dict)


@dataclass
class OAuth:
    providers: dict[str, Provider]  # The one that the plain keys describe is called "".
    resource_servers: dict[str, ResourceServer]
    sign_ons: dict[str, SignOn]
    console_takes_passwords: bool = True
