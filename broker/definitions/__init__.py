"""Users, policies and topology as a JSON document in RabbitMQ's format."""

from leveret.broker.definitions.document import read_definitions
from leveret.broker.definitions.exporting import export_definitions
from leveret.broker.definitions.importing import import_definitions
from leveret.broker.definitions.seeding import seed

__all__ = ["export_definitions", "import_definitions", "read_definitions", "seed"]
