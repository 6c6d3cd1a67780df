"""What the other commands need of the configuration. A healthcheck loads this every second."""

import os
from collections.abc import Mapping

from leveret.broker.config.places import default_data_folder


def served_variables() -> Mapping[str, str]:
    """Those that `leveret serve` sees without flags, which rabbitmq-env.conf may add to."""
    get = os.environ.get
    main_file = get("RABBITMQ_CONFIG_FILE")
    folder = get("LEVERET_CONFIG_DIR") or (main_file and (os.path.dirname(main_file) or "."))
    variables_file = get("RABBITMQ_CONF_ENV_FILE") or (folder and f"{folder}/rabbitmq-env.conf")
    if not variables_file or not os.path.exists(variables_file):
        return os.environ
    from leveret.broker.config.assignments import ConfigError
    from leveret.broker.config.locations import Locations

    try:
        return Locations(None, os.environ, []).variables
    except ConfigError:  # `serve` reports what is wrong with the file.
        return os.environ


def served_data_folder() -> str:
    return default_data_folder(served_variables())
