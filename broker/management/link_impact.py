"""Which links a change would start or stop. Nothing here changes state."""

from collections.abc import Iterable

from leveret.broker.links.link import Link
from leveret.broker.management.answers import Row
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.state.policies import Policy
from leveret.broker.state.upstreams import POLICY_KEYS, upstreams_for
from leveret.broker.state.vhost import VirtualHost
from leveret.broker.state.vhost_policies import federates

_MOST_NAMES = 100


def federation_settings(target: Queue | Exchange, policy: Policy | None) -> Row:
    if policy is None or not federates(policy, target):
        return {}
    return {key: policy.definition[key] for key in POLICY_KEYS if key in policy.definition}


def federation_changes(
    vhost: VirtualHost, target: Queue | Exchange, old: Policy | None, new: Policy | None
) -> dict[str, list[str]]:
    """The upstreams from which it would begin to fetch, and those from which it would cease."""

    def names(policy: Policy | None) -> set[str]:
        if not (definition := federation_settings(target, policy)):
            return set()
        return {each.name for each in upstreams_for(definition, None, vhost.parameters)}

    before, after = names(old), names(new)
    return {"links_started": sorted(after - before), "links_stopped": sorted(before - after)}


def _stopped(links: Iterable[Link]) -> Row:
    names = [f"{link.label} in vhost '{link.vhost.name}'" for link in links]
    return {"links_stopped": {"count": len(names), "names": sorted(names)[:_MOST_NAMES]}}


def stopped_without_vhost(links: list[Link], vhost: str) -> Row:
    """Its own links, and those of other vhosts that have an end in it."""
    return _stopped(
        link
        for link in links
        if link.vhost.name == vhost
        or any(not uri.host and uri.vhost == vhost for side in link.sides() for uri in side.uris)
    )


def stopped_without_user(links: list[Link], user: str, vhost: str | None = None) -> Row:
    """With `vhost`, the user loses only the permission there."""
    return _stopped(
        link
        for link in links
        if any(side.rights.rest_on(user, uri, vhost) for side in link.sides() for uri in side.uris)
    )
