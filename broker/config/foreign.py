"""RabbitMQ's keys and plugins that Leveret does not implement: which are harmless, which refused.

The patterns are `fnmatch`'s.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from leveret.broker.config.assignments import Assignment
from leveret.broker.config.keys import ALIASES, KEYS, LOGIN_TLS_GROUPS, TLS_GROUPS
from leveret.broker.config.plugins import BUILT_IN_PLUGINS, PROTOCOLS

_TLS_TUNING = """honor_cipher_order honor_ecc_order reuse_sessions secure_renegotiate
    client_renegotiation log_level log_alert bypass_pem_cache"""
_HTTP_TUNING = """compress backlog idle_timeout inactivity_timeout request_timeout shutdown_timeout
    max_keepalive"""
_HTTP_GROUPS = """management.tcp management.ssl management.listener.server prometheus.tcp
    prometheus.ssl"""
_PLUGIN_TUNING = """{0}.num_acceptors.* {0}.num_*_acceptors {0}.tcp_listen_options
    {0}.tcp_listen_options.* web_{0}.num_acceptors.* web_{0}.num_*_acceptors web_{0}.tcp.backlog
    web_{0}.ssl.backlog web_{0}.cowboy_opts.* web_{0}.ws_opts.compress
    web_{0}.use_file_handle_cache plugins.rabbitmq_web_{0}_examples"""
# These have a name only in advanced.config.
_ERLANG_TUNING = """ssl_apps.* classic_queue_flow_control mirroring_flow_control fhc_*_buffering
    quorum_commands_soft_limit quorum_cluster_size stream_messages_soft_limit stream_read_ahead
    channel_operation_timeout channel_tick_interval writer_gc_threshold tracking_execution_timeout
    disk_monitor_failure_retr* track_auth_attempt_source credentials_obfuscation_fallback_secret
    dead_letter_worker_* vhost_process_reconciliation_* halt_on_upgrade_failure license_line
    classic_queue_default_version slave_wait_timeout autoheal_state_transition_timeout
    management.process_stats_gc_timeout management.stats_event_max_backlog
    management_agent.rates_mode management_agent.sample_retention_policies.*
    management_agent.force_fine_statistics cluster_nodes.*"""
_LOGIN_TUNING = """auth_cache.cache_module auth_cache.cache_module_args* auth_ldap.log
    auth_ldap.anon_auth auth_*.ssl_hostname_verification"""
# `discovery.py` refuses these if they would bring in another node.
_DISCOVERY = """peer_discovery_* node_type *retr* registration.enabled
    randomized_startup_delay* node_cleanup.* proxy.* classic_config.nodes.* dns.hostname k8s.* aws.*
    consul.* etcd.*"""
# Plugins that others depended on, which do nothing by themselves. Old lists name them.
_LIBRARIES = """accept amqp_client amqp10_client amqp10_common base64url cowboy cowlib eetcd gun
    jose mochiweb oauth2_client prometheus rabbitmq_aws ranch sockjs webmachine"""

# Keys that tune Erlang, RabbitMQ's storage and statistics, or a cluster that one node lacks.
_WITHOUT_EFFECT = [
    *"""
    erlang.* num_acceptors.tcp num_acceptors.ssl socket_writer.gc_threshold reverse_dns_lookups
    tcp_listen_options tcp_listen_options.* default_worker_pool_size
    session_max_per_connection link_max_per_session
    definitions.hashing.algorithm metadata_store.* vm_memory_high_watermark_paging_ratio
    memory_monitor_interval vm_memory_calculation_strategy cluster_partition_handling
    cluster_partition_handling.* cluster_keepalive_interval cluster_tags.* node_tags.*
    delegate_count mirroring_sync_batch_size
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
    log.user.level consumer_disconnected_timeout channel_interceptor.priorities.*
    quorum_queue.member_placement_tag quorum_queue.wal_* quorum_queue.segment_*
    quorum_queue.max_append_entries_rpc_batch_size quorum_queue.compress_mem_tables
    quorum_queue.snapshot_chunk_size management.credential_encryption_secret
    management.restrictions.quorum_queue_replica_operations.disabled aws.prefer_imdsv2
    federation.*.connection_close_timeout federation.*.shutdown.* shovel.local.max_credit
    plugins.rabbitmq_top plugins.rabbitmq_peer_discovery_* plugins.rabbitmq_management_visualiser
    """.split(),  # noqa: SIM905
    *_ERLANG_TUNING.split(),
    *_LOGIN_TUNING.split(),
    "mqtt.retained_message_store_dets_sync_interval",
    *(
        f"{group}.{name}"
        for group in LOGIN_TLS_GROUPS
        for name in (*_TLS_TUNING.split(), "fail_if_no_peer_cert", "hostname_verification")
    ),
    *(key for name in PROTOCOLS for key in _PLUGIN_TUNING.format(name).split()),
    *(f"cluster_formation.{name}" for name in _DISCOVERY.split()),
    *(f"plugins.{name}" for name in _LIBRARIES.split()),
    *(f"{group}.{name}" for group in TLS_GROUPS for name in _TLS_TUNING.split()),
    *(f"{group}.{name}" for group in _HTTP_GROUPS.split() for name in _HTTP_TUNING.split()),
]

# Keys that look like the tuning above, but say who can connect, or which disk keeps the messages.
_NOT_TUNING = {
    "not implemented by Leveret; give each listener its address and port": """
        *tcp_listen_options.port *tcp_listen_options.fd *tcp_listen_options.ip
        *tcp_listen_options.ifaddr *tcp_listen_options.ipv6_v6only *tcp_listen_options.netns
        *tcp_listen_options.bind_to_device erlang.kernel.inet_default_listen_options
    """,
    "not implemented by Leveret, which keeps all data in one folder": """
        raft.data_dir stream.data_dir erlang.ra.*data_dir erlang.mnesia.dir
        erlang.osiris.data_dir
    """,
    "for running Erlang code, which Leveret cannot do": "erlang.-eval erlang.-s erlang.-run",
}

# With one of these values, a key asks for what Leveret does anyway. With another, it is refused.
_ONLY = {
    **dict.fromkeys((*LOGIN_TLS_GROUPS, "auth_ldap.servers"), ("none", "undefined")),
    **{f"{group}.crl_check": ("false",) for group in LOGIN_TLS_GROUPS},
    "definitions.import_backend": (
        "local_filesystem",
        "local",
        "rabbit_definitions_import_local_filesystem",
    ),
    "backing_queue_module": ("rabbit_variable_queue", "rabbit_priority_queue"),
    "config_entry_decoder.passphrase": ("undefined",),
    "stomp.trailing_lf": ("true",),
    "event_exchange.protocol": ("amqp_0_9_1",),
    "shovel.operating_mode": ("standard",),
    "queue_types.*.enabled": ("true",),
    "exchange_types.local_random.enabled": ("true",),
    "management.cors.allow_origins": ("none",),
    "management.http_log_dir": ("none",),
    "cluster_queue_limit": ("infinity",),
    "cluster_exchange_limit": ("infinity",),
    **{f"{group}.max_connections": ("infinity",) for group in _HTTP_GROUPS.split()},
    "deprecated_features.permit.*": ("true",),
    "prometheus.path": ("/metrics",),
    "vhost_max": ("infinity",),
    "channel_max_per_node": ("infinity",),
    "consumer_max_per_channel": ("infinity",),
} | dict.fromkeys(
    (
        "ssl_allow_poodle_attack",
        "ssl_options.crl_check",
        "web_*.ssl.crl_check",
        "prevent_startup_if_node_was_reset",
        "quorum_queue.property_equivalence.relaxed_checks_on_redeclaration",
        "management.listener.ssl",
        "management.restrictions.*",
        "prometheus.authentication.enabled",
        "management.http.hide_allow_header",
        "management.definitions.require_json_extension",
        "message_interceptors.outgoing.timestamp.enabled",
        "shovel.topology.predeclared",
        "log.exchange",
        "log.syslog",
        "log.journald",
    ),
    ("false",),
)

_REFUSED = {
    "a security setting that Leveret does not implement": """
        auth_ldap.ssl_options.* auth_http.ssl_options.*
        auth_oauth2.*https.* trust_store.* credential_validator.*
        rabbitmq_auth_backend_* ssl_options.crl_* ssl_options.cert ssl_options.key.*
        ssl_options.dh ssl_options.dhfile ssl_options.psk_identity definitions.tls.*
        management.cors.* management.csp.* management.hsts.*
        management.headers.* management.login_session_timeout management.listener.ssl_opts*
        management.require_auth_for_api_reference config_entry_decoder.* ssl.*
        amqp_client.* web_*.hsts.*
    """,
    "for a protocol or plugin that Leveret does not have": """
        amqp1_0.* shovel.* federation.* aws.* rabbitmq_*.*
        amqp10_client.* tracing.*
    """,
    "not implemented by Leveret": """
        definitions.https.* runtime_parameters.* message_interceptors.* product.name
        product.version http_dispatch.access_log_dir server_properties.* trace_vhosts.*
        management.http.max_body_size *.filter_aggregated_queue_metrics_pattern log.syslog.*
        log.exchange.* log.journald.* log.*.file log.*.rotation.*
        mqtt.message_interceptors.*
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
    names = (*KEYS, *ALIASES, *_ONLY, *_WITHOUT_EFFECT)
    # Filled in with all of a key, any pattern would look like it.
    known = [_filled_in(name, key) for name in names if "." in key or "*" not in name]
    raise assignment.error(f"unknown key '{key}'{suggestion(key.lower(), known)}")


def _filled_in(pattern: str, key: str) -> str:
    """The pattern with a part of the key for its `*`: the last, unless more follows the `*`."""
    parts = key.split(".")
    is_inner = ".*." in pattern and len(parts) > 1
    return pattern.replace("*", parts[-2 if is_inner else -1])


def suggestion(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    import difflib

    close = difflib.get_close_matches(word, list(known), 1, likeness)
    return f"; did you mean '{close[0]}'?" if close else ""
