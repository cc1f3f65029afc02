groups:
  - name: streamens-service
    rules:
      - alert: StreamensDown
        # Annotation scraping in Kubernetes names the job "kubernetes-pods", and copies pod labels.
        expr: >-
          up{job=~".*streamens.*"} == 0
          or up{app="streamens"} == 0
          or (up == 0 and on (job, instance) last_over_time(streamens_build_info[1d]))
        for: 2m
        labels: {severity: page}
        annotations:
          summary: A worker cannot be scraped.
      - alert: StreamensNotReady
        expr: streamens_ready == 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: A worker keeps failing. Its /readyz says why.
      - alert: StreamensNotCommitting
        expr: >-
          time() - streamens_last_commit_timestamp_seconds > 120
          and streamens_lag_messages > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: Messages are waiting, but nothing is being committed.
      - alert: StreamensFallingBehind
        expr: streamens_lag_messages > 10000 and deriv(streamens_lag_messages[10m]) > 0
        for: 15m
        labels: {severity: warn}
        annotations:
          summary: The lag is large and growing.
      - alert: StreamensRejectingRecords
        expr: >-
          sum by (job) (rate(streamens_rejected_records_total[10m]))
          > 0.01 * sum by (job) (rate(streamens_rows_total[10m]))
        for: 10m
        labels: {severity: warn}
        annotations:
          summary: Over 1% of records are rejected. The rejected output says why.
      - alert: StreamensSettingUnmatched
        expr: streamens_unmatched_settings > 0
        for: 1h
        labels: {severity: warn}
        annotations:
          summary: A configured column or class matches nothing. The log names it.
      - alert: StreamensLabelsStopped
        # A restart or rebalance resets the timestamp, but not the counter.
        expr: >-
          (
            time() - streamens_last_label_timestamp_seconds > 6 * 3600
            or streamens_received_labels_total == on (job, shard) group_left ()
            max by (job, shard) (streamens_received_labels_total offset 6h)
          )
          and rate(streamens_rows_total[1h]) > 0
        labels: {severity: warn}
        annotations:
          summary: Rows arrive, but no true label has for six hours.
      - alert: StreamensLabelsWaiting
        # The second term keeps it firing after a bulk load, when the buffer no longer grows.
        expr: >-
          sum by (job) (delta(streamens_waiting_labels[1h]))
          > 0.1 * sum by (job) (increase(streamens_received_labels_total[1h]))
          or sum by (job) (streamens_waiting_labels)
          > 0.5 * sum by (job) (streamens_received_labels_total > 0)
        for: 30m
        labels: {severity: warn}
        annotations:
          summary: Labels wait for rows that do not arrive. Check that both use the same ids.
      - alert: StreamensLabelsLate
        expr: >-
          sum by (job) (increase(streamens_late_labels_total[1h]))
          > 0.05 * sum by (job) (increase(streamens_received_labels_total[1h]))
        for: 15m
        labels: {severity: warn}
        annotations:
          summary: Over 5% of labels arrive after their row expired. Increase [labels] wait.
      - alert: StreamensLabelsNotJoining
        expr: >-
          sum by (job) (rate(streamens_join_outcomes_total{outcome="unmatched"}[1h]))
          > 0.1 * sum by (job) (rate(streamens_join_outcomes_total{outcome="joined"}[1h]))
        for: 15m
        labels: {severity: warn}
        annotations:
          summary: Many labels find no row. Check the ids, [labels] wait and max_waiting.
      - alert: StreamensLabelsMisrouted
        expr: >-
          time() - (streamens_last_source_event_timestamp_seconds{kind!="topic_recreated"} > 0)
          < 3600
        labels: {severity: warn}
        annotations:
          summary: Labels can reach another shard than their rows. The events name the topic.
      - alert: StreamensTopicRecreated
        expr: >-
          time() - (streamens_last_source_event_timestamp_seconds{kind="topic_recreated"} > 0)
          < 3600
        labels: {severity: warn}
        annotations:
          summary: An input topic was re-created. Unread messages of the deleted one are lost.
  - name: streamens-model
    rules:
      - alert: StreamensWorseThanBaseline
        expr: >-
          streamens_accuracy_bound_ratio{window="recent", bound="upper"}
          < ignoring (bound) streamens_majority_accuracy_ratio{window="recent"}
        for: 15m
        labels: {severity: page}
        annotations:
          summary: The model is clearly worse than always naming the commonest class.
      - alert: StreamensAccuracyDrift
        expr: increase(streamens_drifts_total{kind=~"accuracy_drift|class_drift"}[15m]) > 0
        labels: {severity: warn}
        annotations:
          summary: Accuracy fell, overall or for one class. The events say by how much.
      - alert: StreamensInputDrift
        expr: increase(streamens_drifts_total{kind=~"feature_drift|new_class"}[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: A feature's distribution changed, or a class appeared.
