"""Single sign-on as the console's requests make it, and the sessions that it opens."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests

from leveret.broker.management.web_sessions import REPEAT_SECONDS
from tests.logins.tokens import Bearer
from tests.management.test_sessions import Browser
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.provider import ADMINISTRATOR
from tests.support.waiting import wait_until

pytestmark = pytest.mark.differs("RabbitMQ's console redeems the code in the browser")

HOME = "https://mq.example.com/rabbit/"
CONSOLE = """
management.oauth_enabled = true
management.oauth_client_id = console
management.oauth_client_secret = hush-hush
management.oauth_scopes = openid rabbitmq.tag:*
management.oauth_authorization_endpoint_params.audience = mq
management.oauth_token_endpoint_params.resource = mq
auth_oauth2.resource_servers.portal.scope_prefix = rabbitmq.
auth_oauth2.resource_servers.hidden.id = hidden
management.oauth_resource_servers.hidden.disabled = true
management.oauth_resource_servers.1.id = portal
management.oauth_resource_servers.1.label = Portal
management.oauth_resource_servers.1.oauth_initiated_logon_type = idp_initiated
management.oauth_resource_servers.1.oauth_provider_url = https://portal.example.com
"""


@pytest.fixture(scope="module")
def broker(provider, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sign-on")
    with Daemon(folder, "--testing", config=provider.config + CONSOLE) as running:
        yield running


@pytest.fixture(autouse=True)
def _with_a_healthy_provider_and_no_leak(provider, broker):
    provider.failure, provider.user = None, {"scopes": ADMINISTRATOR}
    yield
    stored = b"".join(path.read_bytes() for path in broker.data_dir.glob("*.segment"))
    assert provider.leaked_into(broker.log + stored.decode("latin-1")) == []
    assert "hush-hush" not in broker.log


def ask(broker, path, **body):
    return Api(broker).request("POST", path, {"id": "rabbitmq", "home": HOME} | body, auth=None)


def visit_provider(broker, provider):
    """What the console then posts."""
    attempt = ask(broker, "sign-on/attempts").json()
    with requests.Session() as browser:
        browser.trust_env, browser.verify = False, str(provider.folder / "ca.pem")
        back = urlsplit(browser.get(attempt["url"], allow_redirects=False).headers["location"])
    assert back._replace(query="").geturl() == f"{HOME}js/oidc-oauth/login-callback.html"
    assert "hush-hush" not in str(attempt)
    return {"code": dict(parse_qsl(back.query))["code"], "verifier": attempt["verifier"]}


class SignedOn(Browser):
    def __init__(self, broker, provider):
        Api.__init__(self, broker)
        opened = ask(broker, "sign-on", **visit_provider(broker, provider))
        assert provider.leaked_into(opened.text + str(opened.headers)) == []
        cookie = opened.headers["set-cookie"].split(";")[0]
        self.headers = {"Cookie": cookie, "X-Session-Key": opened.json()["key"]}


def let_a_minute_pass(broker):
    Api(broker).post("testing/clock/advance", seconds=REPEAT_SECONDS)


def test_the_login_page_learns_the_ways_in_and_no_secret(broker):
    assert Api(broker).call("GET", "sign-on", auth=None) == {
        "takes_passwords": False,
        "providers": [
            {"id": "portal", "label": "Portal", "url": "https://portal.example.com"},
            {"id": "rabbitmq", "label": "rabbitmq", "url": ""},
        ],
    }


def test_a_code_opens_a_session_with_the_tokens_rights(broker, provider):
    provider.user = {"scopes": ["tag:management", "configure:%2F/a.*"]}
    user = SignedOn(broker, provider).get("whoami")
    assert (user["name"], user["tags"]) == ("ann", ["management"])
    assert user["permissions"] == [{"vhost": "/", "decided_by": "oauth2"}]
    asked, redeemed = provider.last["authorization"], provider.last["token"]
    assert (asked["scope"], asked["audience"]) == ("openid rabbitmq.tag:*", "mq")
    assert (redeemed["client_secret"], redeemed["resource"]) == ("hush-hush", "mq")
    assert "user 'ann' at" in broker.log


def test_what_is_refused(broker, provider):
    def status(**changes):
        response = ask(broker, "sign-on", **visit_provider(broker, provider) | changes)
        assert "set-cookie" not in response.headers
        return response.status_code

    assert status(verifier="another") == status(home="https://evil.example/") == 401
    assert status(home="javascript:alert(1)//") == status(code="é") == 400
    assert status(id="portal") == status(id="hidden") == 404
    assert status(padding="x" * 100_000) == 413
    for provider.user in ({"scopes": ADMINISTRATOR, "aud": "other"}, {"scopes": ["read:*/*"]}):
        assert status() == 401
    assert "audience is ['other']" in broker.log
    given, provider.failure = visit_provider(broker, provider), (500, {"error": "x"})
    assert ask(broker, "sign-on", **given).status_code == 503
    elsewhere = {"Origin": "https://evil.example"}
    assert Api(broker).status("POST", "sign-on", {}, auth=None, headers=elsewhere) == 403


def test_the_token_is_renewed_once_for_many_requests_and_after_a_crash(broker, provider):
    browser = SignedOn(broker, provider)
    provider.user = {"scopes": [*ADMINISTRATOR, "tag:new"]}
    before = provider.requests["token"]
    let_a_minute_pass(broker)
    with ThreadPoolExecutor(8) as pool:
        assert all("new" in it["tags"] for it in pool.map(browser.get, ["whoami"] * 8))
    assert provider.requests["token"] == before + 1
    Api(broker).put("vhosts/synced")
    broker.crash_and_restart()
    assert browser.is_in and provider.requests["token"] == before + 2
    browser.delete("session")
    assert not browser.is_in


@pytest.mark.parametrize("change", [{"scopes": ["tag:management"]}, {"sub": "eve"}, None])
def test_a_lost_tag_another_user_or_a_logout_at_the_provider_ends_it(broker, provider, change):
    browser = SignedOn(broker, provider)
    provider.user |= change or provider.refresh_tokens.clear() or {}
    let_a_minute_pass(broker)
    assert not browser.is_in
    provider.user = {"scopes": ADMINISTRATOR}
    assert not browser.is_in


def test_while_the_provider_is_down_a_session_serves_until_its_token_expires(broker, provider):
    provider.user["seconds"] = 8
    browser = SignedOn(broker, provider)
    provider.failure = (503, {})
    let_a_minute_pass(broker)
    assert browser.is_in
    wait_until(lambda: browser.status("GET", "whoami") == 503, 30, pause=0.3)
    provider.failure = None
    assert browser.is_in


def test_a_session_from_a_bearer_token_ends_with_that_token(broker, provider):
    opened = Bearer(broker, provider.token(ADMINISTRATOR, 5)).request("POST", "session")
    cookie = opened.headers["set-cookie"].split(";")[0]
    headers = {"Cookie": cookie, "X-Session-Key": opened.json()["key"]}
    assert Api(broker).call("GET", "whoami", headers=headers)["name"] == "ann"
    wait_until(lambda: Api(broker).status("GET", "whoami", headers=headers) == 401, pause=0.3)


def test_a_built_in_user_of_the_same_name_has_nothing_to_do_with_it(broker, provider):
    browser, api = SignedOn(broker, provider), Api(broker)
    api.user("ann", "")
    api.delete("users/ann")
    assert browser.is_in


def test_a_token_is_taken_from_a_form_only_if_a_provider_is_meant_to_post_one(provider, tmp_path):
    config = provider.config + "management.disable_basic_auth = true"
    with Daemon(tmp_path, "--in-memory", config=config) as broker:
        token, api = provider.token(ADMINISTRATOR), Api(broker)
        assert api.status("POST", "/login", data={"access_token": token}, auth=None) == 404
        assert "only Bearer" in api.refusal(401, "GET", "whoami")
        assert Bearer(broker, token).status("GET", "whoami") == 200


def test_a_browser_may_know_the_provider_by_another_name(provider, tmp_path):
    public = "https://login.example.com/realm"
    console = "management.oauth_enabled = true\nmanagement.oauth_client_id = console\n"
    config = f"{provider.config}{console}management.oauth_provider_url = {public}"
    with Daemon(tmp_path, "--in-memory", config=config) as broker:
        attempt = ask(broker, "sign-on/attempts").json()
        assert attempt["url"].startswith(f"{public}/authorization?")
        assert attempt["logout_url"].startswith(f"{public}/end_session?")
        assert Bearer(broker, provider.token(ADMINISTRATOR, iss=public)).get("whoami")


def test_with_static_keys_the_console_finds_the_provider_by_its_own_url(provider, tmp_path):
    (tmp_path / "key.pem").write_text(provider.keys[0].pem)
    config = provider.config.replace("auth_oauth2.issuer", "management.oauth_provider_url")
    config += "auth_oauth2.signing_keys.first = key.pem\n" + CONSOLE.partition("auth_oauth2")[0]
    with Daemon(tmp_path, "--in-memory", config=config) as broker:
        assert SignedOn(broker, provider).is_in
