# For `promtool test rules`. Each alert fires for the instance bad, not too soon, and never for good.
rule_files: [../../examples/deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="bucketwheel", instance="bad"}
        values: 1 0x9
      - series: up{job="bucketwheel", instance="good"}
        values: 1 0 1x8
    alert_rule_test:
      - {alertname: BucketwheelDown, eval_time: 2m}
      - alertname: BucketwheelDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: bucketwheel, instance: bad}
            exp_annotations:
              summary: "bad does not answer."

  - interval: 1m
    input_series:
      - series: bucketwheel_ready{job="bucketwheel", instance="bad", worker="s/1"}
        values: 1 0x9
      - series: bucketwheel_ready{job="bucketwheel", instance="good", worker="s/1"}
        values: 1 0 0 1x7
      - series: bucketwheel_ready{job="bucketwheel", instance="bad", worker="s/2"}
        values: 1x10
      - series: bucketwheel_ready{job="bucketwheel", instance="good", worker="s/2"}
        values: 1x10
    alert_rule_test:
      - {alertname: BucketwheelNotReady, eval_time: 2m}
      - alertname: BucketwheelNotReady
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: bucketwheel, instance: bad}
            exp_annotations:
              summary: "bad is not ready. Its /readyz says why."

  - interval: 1m
    input_series:
      - series: bucketwheel_worker_up{job="bucketwheel", instance="bad", worker="s/1"}
        values: 1 0x9
      - series: bucketwheel_worker_up{job="bucketwheel", instance="good", worker="s/1"}
        values: 1 0 1x8
    alert_rule_test:
      - {alertname: BucketwheelWorkerSilent, eval_time: 2m}
      - alertname: BucketwheelWorkerSilent
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: bucketwheel, instance: bad}
            exp_annotations:
              summary: "A worker of bad does not answer."

  - interval: 1m
    input_series:
      - series: bucketwheel_store_failing{job="bucketwheel", instance="bad"}
        values: 0 1 0 0 1 0 0 1 0 0
      - series: bucketwheel_store_failing{job="bucketwheel", instance="good"}
        values: 0 1 0x8
    alert_rule_test:
      - {alertname: BucketwheelStoreFailing, eval_time: 5m}
      - alertname: BucketwheelStoreFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: bucketwheel, instance: bad}
            exp_annotations:
              summary: "bad cannot write to its store."

  - interval: 1m
    input_series:
      - series: bucketwheel_store_free_bytes{job="bucketwheel", instance="bad"}
        values: 9x9
      - series: bucketwheel_store_free_bytes{job="bucketwheel", instance="good"}
        values: 11x9
      - series: bucketwheel_store_disk_bytes{job="bucketwheel", instance="bad"}
        values: 100x9
      - series: bucketwheel_store_disk_bytes{job="bucketwheel", instance="good"}
        values: 100x9
    alert_rule_test:
      - {alertname: BucketwheelDiskLow, eval_time: 4m}
      - alertname: BucketwheelDiskLow
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: bucketwheel, instance: bad}
            exp_annotations:
              summary: "Under a tenth of the disk of bad is free."

  - interval: 1m
    input_series:
      - series: bucketwheel_store_free_bytes{job="bucketwheel", instance="bad"}
        values: 1000-1x120
      - series: bucketwheel_store_free_bytes{job="bucketwheel", instance="good"}
        values: 2000-1x120
    alert_rule_test:
      - {alertname: BucketwheelDiskFilling, eval_time: 30m}
      - alertname: BucketwheelDiskFilling
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, job: bucketwheel, instance: bad}
            exp_annotations:
              summary: "The disk of bad will be full within a day."

  - interval: 1m
    input_series:
      - series: bucketwheel_sink_lag_seconds{job="bucketwheel", instance="bad", sink="store"}
        values: 0+60x9
      - series: bucketwheel_sink_lag_seconds{job="bucketwheel", instance="good", sink="store"}
        values: 5x9
    alert_rule_test:
      - {alertname: BucketwheelSinkBehind, eval_time: 2m}
      - alertname: BucketwheelSinkBehind
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: bucketwheel, instance: bad, sink: store}
            exp_annotations:
              summary: "Replies of bad wait over 30 s for the sink store."

  - interval: 1m
    input_series:
      - series: bucketwheel_forward_lag_seconds{job="bucketwheel", instance="bad", target="1"}
        values: 0+60x20
      - series: bucketwheel_forward_lag_seconds{job="bucketwheel", instance="good", target="1"}
        values: 300x20
    alert_rule_test:
      - {alertname: BucketwheelForwardingBehind, eval_time: 15m}
      - alertname: BucketwheelForwardingBehind
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: bucketwheel, instance: bad, target: "1"}
            exp_annotations:
              summary: "Target 1 of bad is over 10 minutes behind."

  - interval: 1m
    input_series:
      - series: bucketwheel_failed_frames{job="bucketwheel", instance="bad"}
        values: 4x5 5x5
      - series: bucketwheel_failed_frames{job="bucketwheel", instance="good"}
        values: 4x5 0x5
    alert_rule_test:
      - {alertname: BucketwheelFramesFailing, eval_time: 4m}
      - alertname: BucketwheelFramesFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: bucketwheel, instance: bad}
            exp_annotations:
              summary: "bad has new failed frames. See `bucketwheel failed`."

  - interval: 1m
    input_series:
      - series: bucketwheel_silent_devices{job="bucketwheel", instance="bad"}
        values: 21x40
      - series: bucketwheel_silent_devices{job="bucketwheel", instance="good"}
        values: 19x40
      - series: bucketwheel_known_devices{job="bucketwheel", instance="bad"}
        values: 100x40
      - series: bucketwheel_known_devices{job="bucketwheel", instance="good"}
        values: 100x40
    alert_rule_test:
      - {alertname: BucketwheelDevicesSilent, eval_time: 29m}
      - alertname: BucketwheelDevicesSilent
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, job: bucketwheel, instance: bad}
            exp_annotations:
              summary: "Over a fifth of the devices of bad are silent."

  - interval: 1m
    input_series:
      - series: bucketwheel_jobs{job="bucketwheel", instance="bad", state="stopped"}
        values: 1x370
      - series: bucketwheel_jobs{job="bucketwheel", instance="good", state="stopped"}
        values: 1x60 0x310
    alert_rule_test:
      - {alertname: BucketwheelJobStopped, eval_time: 5h}
      - alertname: BucketwheelJobStopped
        eval_time: 365m
        exp_alerts:
          - exp_labels: {severity: warning, job: bucketwheel, instance: bad}
            exp_annotations:
              summary: "A job of bad has been stopped for 6 hours."

  - interval: 1m
    input_series:
      - series: bucketwheel_job_partitions{job="bucketwheel", instance="bad", state="waiting"}
        values: 60000x70
      - series: bucketwheel_job_partitions{job="bucketwheel", instance="good", state="waiting"}
        values: 60000-1000x59 0x10
    alert_rule_test:
      - {alertname: BucketwheelJobsBacklog, eval_time: 59m}
      - alertname: BucketwheelJobsBacklog
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, job: bucketwheel, instance: bad}
            exp_annotations:
              summary: "Over 50,000 partitions of bad have been waiting for an hour."
