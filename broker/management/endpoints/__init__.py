"""The endpoints under /api, one module for each kind of object."""

from leveret.broker.management.endpoints import (
    access,
    bindings,
    connections,
    definitions,
    exchanges,
    health,
    messages,
    overview,
    policies,
    queues,
)

_MODULES = (
    overview,
    health,
    queues,
    exchanges,
    messages,
    bindings,
    connections,
    access,
    policies,
    definitions,
)
API = [endpoint for module in _MODULES for endpoint in module.ENDPOINTS]
