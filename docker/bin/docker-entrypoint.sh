#!/bin/sh
# Flags go to the broker. Anything else is a command of its own.
case "${1--}" in
-*) exec rabbitmq-server "$@" ;;
*) exec "$@" ;;
esac
