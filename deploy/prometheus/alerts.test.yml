# Each alert stays quiet while all is well, and fires once it is not.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - series: 'up{job="streamens"}'
        values: 1x10 0x10
    alert_rule_test:
      - {alertname: StreamensDown, eval_time: 12m}
      - alertname: StreamensDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: streamens, severity: page}
            exp_annotations:
              summary: A worker cannot be scraped.
  - interval: 1m
    input_series:
      - series: 'up{job="kubernetes-pods", instance="never-started", app="streamens"}'
        values: 0x20
      - series: 'up{job="kubernetes-pods", instance="other-application"}'
        values: 0x20
      - series: 'up{job="kubernetes-pods", instance="unlabelled"}'
        values: 1x5 0x15
      - series: 'streamens_build_info{job="kubernetes-pods", instance="unlabelled"}'
        values: 1x5 stale
    alert_rule_test:
      - alertname: StreamensDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: kubernetes-pods, instance: never-started, app: streamens, severity: page}
            exp_annotations:
              summary: A worker cannot be scraped.
          - exp_labels: {job: kubernetes-pods, instance: unlabelled, severity: page}
            exp_annotations:
              summary: A worker cannot be scraped.
  - interval: 1m
    input_series:
      - series: 'streamens_last_source_event_timestamp_seconds{kind="keys_misrouted"}'
        values: 0x9 600x70
      - series: 'streamens_last_source_event_timestamp_seconds{kind="topic_recreated"}'
        values: 0x9 600x70
    alert_rule_test:
      - {alertname: StreamensLabelsMisrouted, eval_time: 9m}
      - {alertname: StreamensTopicRecreated, eval_time: 9m}
      - alertname: StreamensLabelsMisrouted
        eval_time: 11m
        exp_alerts:
          - exp_labels: {kind: keys_misrouted, severity: warn}
            exp_annotations:
              summary: Labels can reach another shard than their rows. The events name the topic.
      - alertname: StreamensTopicRecreated
        eval_time: 11m
        exp_alerts:
          - exp_labels: {kind: topic_recreated, severity: warn}
            exp_annotations:
              summary: An input topic was re-created. Unread messages of the deleted one are lost.
      - {alertname: StreamensLabelsMisrouted, eval_time: 75m}
      - {alertname: StreamensTopicRecreated, eval_time: 75m}
  - interval: 1m
    input_series:
      - series: 'streamens_ready'
        values: 1x10 0x10
    alert_rule_test:
      - {alertname: StreamensNotReady, eval_time: 12m}
      - alertname: StreamensNotReady
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: A worker keeps failing. Its /readyz says why.
  - interval: 1m
    input_series:
      - series: 'streamens_last_commit_timestamp_seconds'
        values: 0x20
      - series: 'streamens_lag_messages'
        values: 0x10 5x10
    alert_rule_test:
      - {alertname: StreamensNotCommitting, eval_time: 10m}
      - alertname: StreamensNotCommitting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Messages are waiting, but nothing is being committed.
  - interval: 1m
    input_series:
      - series: 'streamens_lag_messages'
        values: 90000-1000x30 60000+1000x40
    alert_rule_test:
      - {alertname: StreamensFallingBehind, eval_time: 30m}
      - alertname: StreamensFallingBehind
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warn}
            exp_annotations:
              summary: The lag is large and growing.
  - interval: 1m
    input_series:
      - series: 'streamens_rows_total{job="s"}'
        values: 0+1000x60
      - series: 'streamens_rejected_records_total{job="s"}'
        values: 0+1x30 30+100x30
    alert_rule_test:
      - {alertname: StreamensRejectingRecords, eval_time: 30m}
      - alertname: StreamensRejectingRecords
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: s, severity: warn}
            exp_annotations:
              summary: Over 1% of records are rejected. The rejected output says why.
  - interval: 1m
    input_series:
      - series: 'streamens_rows_total'
        values: 0+10x420
      - series: 'streamens_last_label_timestamp_seconds'
        values: 0x420
    alert_rule_test:
      - {alertname: StreamensLabelsStopped, eval_time: 5h}
      - alertname: StreamensLabelsStopped
        eval_time: 7h
        exp_alerts:
          - exp_labels: {severity: warn}
            exp_annotations:
              summary: Rows arrive, but no true label has for six hours.
  # The feed is dead, and the shard moves to another worker after four hours.
  - interval: 1m
    input_series:
      - series: 'streamens_rows_total{job="s", shard="0", instance="new"}'
        values: _x240 0+10x180
      - series: 'streamens_last_label_timestamp_seconds{job="s", shard="0", instance="new"}'
        values: _x240 14400x180
      - series: 'streamens_received_labels_total{job="s", shard="0", instance="new"}'
        values: _x240 500x180
      - series: 'streamens_received_labels_total{job="s", shard="0", instance="old"}'
        values: 0+10x50 500x188 stale
    alert_rule_test:
      - {alertname: StreamensLabelsStopped, eval_time: 6h30m}
      - alertname: StreamensLabelsStopped
        eval_time: 7h
        exp_alerts:
          - exp_labels: {job: s, shard: '0', instance: new, severity: warn}
            exp_annotations:
              summary: Rows arrive, but no true label has for six hours.
  # After two hours, the labels' ids stop matching.
  - interval: 1m
    input_series:
      - series: 'streamens_received_labels_total{job="s"}'
        values: 100000+100x180
      - series: 'streamens_waiting_labels{job="s"}'
        values: 20x120 20+100x60
    alert_rule_test:
      - {alertname: StreamensLabelsWaiting, eval_time: 2h}
      - alertname: StreamensLabelsWaiting
        eval_time: 170m
        exp_alerts:
          - exp_labels: {job: s, severity: warn}
            exp_annotations:
              summary: Labels wait for rows that do not arrive. Check that both use the same ids.
  # One bulk load of labels never joins.
  - interval: 1m
    input_series:
      - series: 'streamens_received_labels_total{job="s"}'
        values: 0x9 317x300
      - series: 'streamens_waiting_labels{job="s"}'
        values: 0x9 317x300
    alert_rule_test:
      - {alertname: StreamensLabelsWaiting, eval_time: 9m}
      - alertname: StreamensLabelsWaiting
        eval_time: 5h
        exp_alerts:
          - exp_labels: {job: s, severity: warn}
            exp_annotations:
              summary: Labels wait for rows that do not arrive. Check that both use the same ids.
  # A bulk load of labels joins ten minutes later.
  - interval: 1m
    input_series:
      - series: 'streamens_received_labels_total{job="s"}'
        values: 0x9 317x120
      - series: 'streamens_waiting_labels{job="s"}'
        values: 0x9 317x10 0x110
    alert_rule_test:
      - {alertname: StreamensLabelsWaiting, eval_time: 20m}
      - {alertname: StreamensLabelsWaiting, eval_time: 45m}
      - {alertname: StreamensLabelsWaiting, eval_time: 2h}
  - interval: 1m
    input_series:
      - series: 'streamens_received_labels_total{job="s"}'
        values: 0+100x120
      - series: 'streamens_late_labels_total{job="s"}'
        values: 0+1x60 60+30x60
    alert_rule_test:
      - {alertname: StreamensLabelsLate, eval_time: 60m}
      - alertname: StreamensLabelsLate
        eval_time: 100m
        exp_alerts:
          - exp_labels: {job: s, severity: warn}
            exp_annotations:
              summary: Over 5% of labels arrive after their row expired. Increase [labels] wait.
  - interval: 1m
    input_series:
      - series: 'streamens_unmatched_settings'
        values: 1x30 0x29 1x70
    alert_rule_test:
      - {alertname: StreamensSettingUnmatched, eval_time: 70m}
      - alertname: StreamensSettingUnmatched
        eval_time: 125m
        exp_alerts:
          - exp_labels: {severity: warn}
            exp_annotations:
              summary: A configured column or class matches nothing. The log names it.
  - interval: 1m
    input_series:
      - series: 'streamens_join_outcomes_total{job="s", outcome="joined"}'
        values: 0+100x120
      - series: 'streamens_join_outcomes_total{job="s", outcome="unmatched"}'
        values: 0+1x60 60+100x60
    alert_rule_test:
      - {alertname: StreamensLabelsNotJoining, eval_time: 60m}
      - alertname: StreamensLabelsNotJoining
        eval_time: 100m
        exp_alerts:
          - exp_labels: {job: s, severity: warn}
            exp_annotations:
              summary: Many labels find no row. Check the ids, [labels] wait and max_waiting.
  - interval: 1m
    input_series:
      - series: 'streamens_accuracy_bound_ratio{window="recent", bound="upper"}'
        values: 0.9x30 0.5x30
      - series: 'streamens_majority_accuracy_ratio{window="recent"}'
        values: 0.6x60
    alert_rule_test:
      - {alertname: StreamensWorseThanBaseline, eval_time: 30m}
      - alertname: StreamensWorseThanBaseline
        eval_time: 50m
        exp_alerts:
          - exp_labels: {window: recent, severity: page}
            exp_annotations:
              summary: The model is clearly worse than always naming the commonest class.
  - interval: 1m
    input_series:
      - series: 'streamens_drifts_total{kind="accuracy_drift"}'
        values: 0x10 1x30
    alert_rule_test:
      - {alertname: StreamensAccuracyDrift, eval_time: 40m}
      - alertname: StreamensAccuracyDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {kind: accuracy_drift, severity: warn}
            exp_annotations:
              summary: Accuracy fell, overall or for one class. The events say by how much.
  - interval: 1m
    input_series:
      - series: 'streamens_drifts_total{kind="feature_drift"}'
        values: 0x10 1x30
    alert_rule_test:
      - {alertname: StreamensInputDrift, eval_time: 40m}
      - alertname: StreamensInputDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {kind: feature_drift, severity: info}
            exp_annotations:
              summary: A feature's distribution changed, or a class appeared.
