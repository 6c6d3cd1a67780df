"""Finds the broker's data for the other commands. A healthcheck loads this every second."""

import os

from leveret.broker.config.places import default_data_folder


def served_data_folder() -> str:
    """The one that `leveret serve` uses without flags, which rabbitmq-env.conf may have moved."""
    get = os.environ.get
    main_file = get("RABBITMQ_CONFIG_FILE")
    folder = get("LEVERET_CONFIG_DIR") or (main_file and (os.path.dirname(main_file) or "."))
    variables_file = get("RABBITMQ_CONF_ENV_FILE") or (folder and f"{folder}/rabbitmq-env.conf")
    if not variables_file or not os.path.exists(variables_file):
        return default_data_folder()
    from leveret.broker.config.assignments import ConfigError
    from leveret.broker.config.sources import Sources

    try:
        return default_data_folder(Sources(None, os.environ, []).variables)
    except ConfigError:  # It is for `serve` to say what is wrong with the file.
        return default_data_folder()
