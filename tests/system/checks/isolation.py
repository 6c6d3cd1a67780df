"""No client stops a broker, and none suffers for another. `Intruder` checks a tenant's rights."""


def faults(world):
    for node in world.nodes:
        if not node.is_alive():
            yield f"Isolation: {node.name} has stopped: {node.log[-1500:]}"
        elif (start := node.log.find("Traceback")) >= 0:
            yield f"Isolation: {node.name} logged {node.log[start : start + 2000]}"
    for flow in world.flows:
        errors = [error for client in flow.clients for error in client.errors]
        if errors and not flow.promise.interruptions:
            yield f"Isolation: a client of flow {flow.number} was cut off: {errors[0]}"
