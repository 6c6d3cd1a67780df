# From the top of the repository: docker build -f docker/Dockerfile -t leveret .

# Any Debian with Python 3.11 or later, its headers and its venv module.
ARG BASE=python:3.14-slim

FROM ${BASE} AS build
# A wheel in build/wheel that was compiled for the base's Python, to save compiling again.
ARG WHEEL=
RUN [ -n "$WHEEL" ] || { apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gcc libc6-dev; }
COPY . /source
# Without a compiler the install would still succeed, as the slow build.
RUN python3 -m venv /opt/leveret \
 && /opt/leveret/bin/pip install --no-cache-dir "/source${WHEEL:+/$WHEEL}[cluster,logins]" \
 && /opt/leveret/bin/pip uninstall --yes pip setuptools \
 && /opt/leveret/bin/python -c "from leveret.broker.runtime.service import COMPILED; assert COMPILED"

FROM ${BASE}
COPY --from=build /opt/leveret /opt/leveret
COPY docker/bin/ /usr/local/bin/
# The user and the folders are those of RabbitMQ's image, so its volumes and files fit.
RUN groupadd --system --gid 999 rabbitmq \
 && useradd --system --uid 999 --gid 999 --home-dir /var/lib/rabbitmq rabbitmq \
 && install -d -o rabbitmq -g rabbitmq -m 1777 \
      /var/lib/rabbitmq /var/lib/rabbitmq/mnesia /var/log/rabbitmq \
 && install -d -o rabbitmq -g rabbitmq /etc/rabbitmq /etc/rabbitmq/conf.d \
 && echo '[rabbitmq_management].' > /etc/rabbitmq/enabled_plugins \
 && ln -s rabbitmqctl /usr/local/bin/rabbitmq-diagnostics \
 && ln -s rabbitmqctl /usr/local/bin/rabbitmq-upgrade

# The data goes to $XDG_DATA_HOME/leveret, which leaves RABBITMQ_MNESIA_BASE free to move it.
ENV XDG_DATA_HOME=/var/lib/rabbitmq \
    LEVERET_CONFIG_DIR=/etc/rabbitmq \
    LEVERET_BIND=:: \
    LOGS_DIRECTORY=/var/log/rabbitmq \
    HOME=/var/lib/rabbitmq \
    LANG=C.UTF-8
# There is no USER: rabbitmq-server needs root for a mount that Docker has just made, and then
# drops to 999.
VOLUME /var/lib/rabbitmq
EXPOSE 5671 5672 15671 15672 15691 15692
# MQTT and STOMP, with TLS, and over WebSockets. Each opens only with its plugin.
EXPOSE 1883 8883 15675 15676 61613 61614 15673 15674
HEALTHCHECK --interval=2s --timeout=10s --start-period=2m --start-interval=500ms --retries=10 \
  CMD ["rabbitmq-diagnostics", "-q", "ping"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["docker-entrypoint.sh"]
CMD ["rabbitmq-server"]
