# Alerts for Leveret. They need only /metrics, scraped by a job named `leveret`.
groups:
  - name: leveret
    rules:
      - alert: LeveretDown
        expr: up{job="leveret"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: LeveretPublishersBlocked
        expr: leveret_publishers_blocked == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} blocks publishers: {{ $labels.cause }}"

      - alert: LeveretNoLeader
        expr: max by (job) (leveret_cluster_node_leader) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No node of the cluster leads

      # Only the leader knows of all nodes, so each scraped instance is judged by itself.
      - alert: LeveretNoStandby
        expr: |
          count by (job, instance) (leveret_cluster_node_leader == 1)
          unless on (job, instance) (
            leveret_cluster_node_leader == 0
            and leveret_cluster_node_up == 1
            and leveret_cluster_node_problem == 0
            and leveret_cluster_node_lag_seconds < 10
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: No standby could take over

      - alert: LeveretNodeUnwell
        expr: |
          max by (job, node) (
            leveret_cluster_node_up == 0
            or leveret_cluster_node_problem == 1
            or leveret_cluster_node_lag_seconds > 60
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} is down, far behind or has a problem; see cluster_status"

      - alert: LeveretConnectionsRefused
        expr: rabbitmq_alarms_file_descriptor_limit{job="leveret"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} takes no more connections"

      - alert: LeveretLinkStuck
        expr: leveret_links_stuck > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A shovel or a federation link is down or blocked

      - alert: LeveretLinkDropsMessages
        expr: increase(leveret_links_messages_unroutable_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A link drops messages that fit no binding at its destination

      # Limits, TTLs and a stream's retention drop what somebody asked them to drop. A publish that
      # nobody listens for, such as one of Celery's events, is no loss either.
      - alert: LeveretMessagesLost
        expr: |
          increase(leveret_messages_dropped_total{from="queue", reason=~"unroutable|cycle|refused"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Dead letters have nowhere to go, or a full queue refuses messages: {{ $labels.reason }}"

      - alert: LeveretDeadLettersKept
        expr: leveret_queue_dead_letters_kept > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Dead letters wait for a queue to take them

      - alert: LeveretMessagesWaiting
        expr: leveret_queue_head_message_age_seconds > 600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A message has waited for more than ten minutes

      - alert: LeveretCertificateExpires
        expr: leveret_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.path }} expires within two weeks"
