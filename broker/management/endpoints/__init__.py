"""The endpoints under /api, one module for each kind of object."""

from leveret.broker.management.endpoints.access import ENDPOINTS as ACCESS
from leveret.broker.management.endpoints.bindings import ENDPOINTS as BINDINGS
from leveret.broker.management.endpoints.connections import ENDPOINTS as CONNECTIONS
from leveret.broker.management.endpoints.definitions import ENDPOINTS as DEFINITIONS
from leveret.broker.management.endpoints.dropped import ENDPOINTS as DROPPED
from leveret.broker.management.endpoints.exchanges import ENDPOINTS as EXCHANGES
from leveret.broker.management.endpoints.finding import ENDPOINTS as FINDING
from leveret.broker.management.endpoints.health import ENDPOINTS as HEALTH
from leveret.broker.management.endpoints.links import ENDPOINTS as LINKS
from leveret.broker.management.endpoints.logins import ENDPOINTS as LOGINS
from leveret.broker.management.endpoints.messages import ENDPOINTS as MESSAGES
from leveret.broker.management.endpoints.mqtt import ENDPOINTS as MQTT
from leveret.broker.management.endpoints.nodes import ENDPOINTS as NODES
from leveret.broker.management.endpoints.overview import ENDPOINTS as OVERVIEW
from leveret.broker.management.endpoints.policies import ENDPOINTS as POLICIES
from leveret.broker.management.endpoints.previews import ENDPOINTS as PREVIEWS
from leveret.broker.management.endpoints.queues import ENDPOINTS as QUEUES
from leveret.broker.management.endpoints.running import ENDPOINTS as RUNNING
from leveret.broker.management.endpoints.scheduling import ENDPOINTS as SCHEDULING
from leveret.broker.management.endpoints.session import ENDPOINTS as SESSION
from leveret.broker.management.endpoints.sign_on import ENDPOINTS as SIGN_ON
from leveret.broker.management.endpoints.stuck import ENDPOINTS as STUCK
from leveret.broker.management.endpoints.tracing import ENDPOINTS as TRACING
from leveret.broker.management.endpoints.waiting import ENDPOINTS as WAITING

API = [
    *OVERVIEW,
    *STUCK,
    *NODES,
    *HEALTH,
    *RUNNING,
    *QUEUES,
    *EXCHANGES,
    *MESSAGES,
    *WAITING,
    *DROPPED,
    *FINDING,
    *SCHEDULING,
    *TRACING,
    *BINDINGS,
    *CONNECTIONS,
    *MQTT,
    *ACCESS,
    *LOGINS,
    *POLICIES,
    *LINKS,
    *DEFINITIONS,
    *PREVIEWS,
    *SESSION,
    *SIGN_ON,
]
