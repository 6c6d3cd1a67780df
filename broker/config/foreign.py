"""RabbitMQ's keys and plugins that Leveret does not implement: which are harmless, which refused.

The patterns are `fnmatch`'s.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from leveret.broker.config.assignments import Assignment
from leveret.broker.config.keys import ALIASES, KEYS, TLS_GROUPS
from leveret.broker.config.plugins import BUILT_IN_PLUGINS

_TLS_TUNING = """honor_cipher_order honor_ecc_order reuse_sessions secure_renegotiate
    client_renegotiation log_level log_alert bypass_pem_cache"""
_HTTP_TUNING = """compress backlog idle_timeout inactivity_timeout request_timeout shutdown_timeout
    max_keepalive"""
_HTTP_GROUPS = """management.tcp management.ssl management.listener.server prometheus.tcp
    prometheus.ssl"""

# Keys that tune Erlang, RabbitMQ's storage and statistics, or a cluster that one node lacks.
_WITHOUT_EFFECT = [
    *"""
    erlang.* num_acceptors.tcp num_acceptors.ssl socket_writer.gc_threshold reverse_dns_lookups
    tcp_listen_options tcp_listen_options.* default_worker_pool_size
    session_max_per_connection link_max_per_session
    definitions.hashing.algorithm metadata_store.* vm_memory_high_watermark_paging_ratio
    memory_monitor_interval vm_memory_calculation_strategy cluster_partition_handling
    cluster_partition_handling.* cluster_keepalive_interval cluster_tags.* node_tags.*
    cluster_formation.node_type cluster_formation.*retr* cluster_formation.randomized_startup_delay*
    cluster_formation.registration.enabled delegate_count mirroring_sync_batch_size
    mirroring_sync_max_throughput queue_master_locator queue_leader_locator collect_statistics
    collect_statistics_interval hipe_compile mnesia_table_loading_retry_timeout
    mnesia_table_loading_retry_limit message_store_shutdown_timeout msg_store_*
    queue_index_embed_msgs_below queue_index_max_journal_entries credit_flow_default_credit
    credit_flow_default_credit.* lazy_queue_explicit_gc_run_operation_threshold
    queue_explicit_gc_run_operation_threshold background_gc_enabled background_gc_target_interval
    vhost_restart_strategy motd_file net_ticktime distribution.* sysmon_handler.* raft.* stream.*
    classic_queue.default_version quorum_queue.compute_checksums quorum_queue.initial_cluster_size
    quorum_queue.commands_soft_limit quorum_queue.continuous_membership_reconciliation.*
    management.rates_mode management.sample_retention_policies.* management.disable_stats
    management.enable_queue_totals management.db_cache_multiplier management.delegate_count
    management.cors.max_age management_agent.disable_metrics_collector
    log.summarize_process_state log.error_logger_format_depth log.console.use_colors
    log.console.color_esc_seqs.* log.*.formatter.* log.*.rotation.date log.*.rotation.compress
    log.channel.level log.mirroring.level log.queue.level log.federation.level log.upgrade.level
    log.ra.level log.exchange.level log.syslog.level log.journald.level
    plugins.rabbitmq_top plugins.rabbitmq_peer_discovery_* plugins.rabbitmq_management_visualiser
    """.split(),  # noqa: SIM905
    *(f"{group}.{name}" for group in TLS_GROUPS for name in _TLS_TUNING.split()),
    *(f"{group}.{name}" for group in _HTTP_GROUPS.split() for name in _HTTP_TUNING.split()),
]

# Keys that look like the tuning above, but say who can connect, or which disk keeps the messages.
_NOT_TUNING = {
    "not implemented by Leveret; give each listener its address and port": """
        tcp_listen_options.port tcp_listen_options.fd tcp_listen_options.ip
        tcp_listen_options.ifaddr tcp_listen_options.ipv6_v6only tcp_listen_options.netns
        tcp_listen_options.bind_to_device erlang.kernel.inet_default_listen_options
    """,
    "not implemented by Leveret, which keeps all data in one folder": """
        raft.data_dir stream.data_dir erlang.ra.*data_dir erlang.mnesia.dir
    """,
    "for running Erlang code, which Leveret cannot do": "erlang.-eval erlang.-s erlang.-run",
}

# With one of these values, a key asks for what Leveret does anyway. With another, it is refused.
_ONLY = {
    "auth_backends.*": ("internal", "rabbit_auth_backend_internal"),
    "definitions.import_backend": (
        "local_filesystem",
        "local",
        "rabbit_definitions_import_local_filesystem",
    ),
    "cluster_formation.peer_discovery_backend": (
        "classic_config",
        "rabbit_peer_discovery_classic_config",
    ),
    "deprecated_features.permit.*": ("true",),
    "prometheus.path": ("/metrics",),
    "vhost_max": ("infinity",),
    "channel_max_per_node": ("infinity",),
    "consumer_max_per_channel": ("infinity",),
} | dict.fromkeys(
    (
        "proxy_protocol",
        "ssl_allow_poodle_attack",
        "ssl_options.crl_check",
        "prevent_startup_if_node_was_reset",
        "quorum_queue.property_equivalence.relaxed_checks_on_redeclaration",
        "management.listener.ssl",
        "management.oauth_enabled",
        "management.disable_basic_auth",
        "management.restrictions.*",
        "prometheus.authentication.enabled",
        "log.exchange",
        "log.syslog",
        "log.journald",
    ),
    ("false",),
)

_REFUSED = {
    "a security setting that Leveret does not implement": """
        auth_ldap.* auth_http.* auth_oauth2.* auth_cache.* trust_store.* credential_validator.*
        rabbitmq_auth_backend_* default_users.* ssl_options.crl_* ssl_options.cert ssl_options.key.*
        ssl_options.dh ssl_options.dhfile ssl_options.psk_identity definitions.tls.*
        management.oauth_* management.cors.* management.csp.* management.hsts.*
        management.headers.* management.login_session_timeout management.listener.ssl_opts*
        management.require_auth_for_api_reference config_entry_decoder.* ssl.*
    """,
    "for RabbitMQ's clustering; see cluster.url": "cluster_formation.* cluster_nodes*",
    "for a protocol or plugin that Leveret does not have": """
        mqtt.* stomp.* web_mqtt.* web_stomp.* amqp1_0.* shovel.* federation.* aws.* rabbitmq_*.*
    """,
    "not implemented by Leveret": """
        definitions.https.* default_policies.* default_limits.* cluster_queue_limit
        cluster_exchange_limit runtime_parameters.* message_interceptors.* queue_types.*
        exchange_types.* product.name product.version management.http_log_dir
        management.http.max_body_size *.filter_aggregated_queue_metrics_pattern log.syslog.*
        log.exchange.* log.journald.* log.*.file log.*.rotation.*
    """,
}


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _refuse_any(assignment: Assignment, refused: dict[str, str]) -> None:
    for why, patterns in refused.items():
        if _matches(assignment.key, patterns.split()):
            raise assignment.error(f"{assignment.key.removeprefix('erlang.')} is {why}")


def judge(assignment: Assignment) -> bool:
    """True if Leveret does this anyway, and False if it has no effect. Otherwise it is refused."""
    key = assignment.key
    _refuse_any(assignment, _NOT_TUNING)
    if _matches(key, _WITHOUT_EFFECT):
        return False
    if key.startswith("plugins."):
        plugin = key.removeprefix("plugins.")
        if plugin in BUILT_IN_PLUGINS:
            return True
        hint = suggestion(plugin, BUILT_IN_PLUGINS, 0.9)
        raise assignment.error(f"Leveret does not have the plugin {plugin}{hint}")
    for pattern, allowed in _ONLY.items():
        if fnmatchcase(key, pattern):
            if assignment.text.lower() in allowed:
                return True
            raise assignment.error(f"Leveret implements only {key} = {allowed[0]}")
    _refuse_any(assignment, _REFUSED)
    last = key.rpartition(".")[2]
    known = [name.replace("*", last) for name in (*KEYS, *ALIASES, *_ONLY, *_WITHOUT_EFFECT)]
    raise assignment.error(f"unknown key '{key}'{suggestion(key.lower(), known)}")


def suggestion(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    import difflib

    close = difflib.get_close_matches(word, list(known), 1, likeness)
    return f"; did you mean '{close[0]}'?" if close else ""
