# Prometheus alert rules for Bucketwheel. They expect a scrape job named bucketwheel.
# Under --processes each worker has series of its own, so the rules drop the worker label.
groups:
  - name: bucketwheel
    rules:
      - alert: BucketwheelDown
        expr: up{job="bucketwheel"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: BucketwheelNotReady
        # Longer than a drain, so that a restart raises nothing.
        expr: min without (worker) (bucketwheel_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /readyz says why."

      - alert: BucketwheelWorkerSilent
        expr: min without (worker) (bucketwheel_worker_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.instance }} does not answer."

      - alert: BucketwheelStoreFailing
        # A store that gets few readings shows its failures only now and then.
        expr: max without (worker) (max_over_time(bucketwheel_store_failing[5m])) == 1
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its store."

      - alert: BucketwheelDiskLow
        expr: min without (worker) (bucketwheel_store_free_bytes / bucketwheel_store_disk_bytes) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Under a tenth of the disk of {{ $labels.instance }} is free."

      - alert: BucketwheelDiskFilling
        expr: predict_linear((min without (worker) (bucketwheel_store_free_bytes))[6h:5m], 86400) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full within a day."

      - alert: BucketwheelSinkBehind
        expr: max without (worker) (bucketwheel_sink_lag_seconds) > 30
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Replies of {{ $labels.instance }} wait over 30 s for the sink {{ $labels.sink }}."

      - alert: BucketwheelForwardingBehind
        expr: bucketwheel_forward_lag_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Target {{ $labels.target }} of {{ $labels.instance }} is over 10 minutes behind."

      - alert: BucketwheelFramesFailing
        expr: max without (worker) (delta(bucketwheel_failed_frames[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has new failed frames. See `bucketwheel failed`."

      - alert: BucketwheelDevicesSilent
        expr: max without (worker) (bucketwheel_silent_devices / bucketwheel_known_devices) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the devices of {{ $labels.instance }} are silent."

      - alert: BucketwheelJobStopped
        expr: max without (worker, state) (bucketwheel_jobs{state="stopped"}) > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "A job of {{ $labels.instance }} has been stopped for 6 hours."

      - alert: BucketwheelJobsBacklog
        expr: max without (worker, state) (bucketwheel_job_partitions{state="waiting"}) > 50000
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Over 50,000 partitions of {{ $labels.instance }} have been waiting for an hour."
