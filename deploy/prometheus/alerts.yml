groups:
  - name: muster
    rules:
      - alert: MusterCoordinatorDown
        expr: up{job="muster"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The coordinator does not answer. Training goes on, but no failure is recovered from.

      - alert: MusterJobFailed
        expr: muster_job_state{state="FAILED"} == 1
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} has failed.

      - alert: MusterJobNotRecovering
        expr: muster_job_state{state="RECOVERING"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} has been recovering for 10 minutes.

      # A job that has never reported a step, as a command need not, is left alone.
      - alert: MusterJobStalled
        expr: >
          changes(muster_job_step[10m]) == 0 and muster_job_step > 0
          and on (instance, job_id) muster_job_state{state="RUNNING"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} is running, but has finished no step for 15 minutes.

      # Only NaN differs from itself.
      - alert: MusterLossNotFinite
        expr: >
          (muster_job_loss != muster_job_loss or muster_job_loss == +Inf)
          and on (instance, job_id) muster_job_state{state="RUNNING"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The loss of job {{ $labels.job_name }} is not finite.

      - alert: MusterFrequentIncidents
        expr: sum without (cause) (increase(muster_job_incidents_total[1h])) > 3
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} has had more than 3 incidents in an hour.

      - alert: MusterLowGoodput
        expr: >
          0 < muster_job_goodput_ratio < 0.8
          and on (instance, job_id) muster_job_state{state="RUNNING"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Less than 80% of the time of job {{ $labels.job_name }} has made kept steps.

      - alert: MusterJobNeedsAttention
        expr: muster_job_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} has a warning, such as a failing write or a slow rank.

      - alert: MusterNodeLost
        expr: muster_node_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} is lost.
