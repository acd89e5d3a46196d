# For `promtool test rules`: the rules whose expressions are not plain.
rule_files:
  - ../../deploy/prometheus/alerts.yml
tests:
  - interval: 1m
    input_series:
      - {series: 'muster_job_state{job_id="a", job_name="stuck", state="RUNNING"}', values: 1+0x30}
      - {series: 'muster_job_step{job_id="a", job_name="stuck"}', values: 7+0x30}
      - {series: 'muster_job_loss{job_id="a", job_name="stuck"}', values: NaN NaN NaN NaN NaN NaN NaN NaN}
      - {series: 'muster_job_state{job_id="b", job_name="fine", state="RUNNING"}', values: 1+0x30}
      - {series: 'muster_job_step{job_id="b", job_name="fine"}', values: 1+1x30}
      - {series: 'muster_job_loss{job_id="b", job_name="fine"}', values: 2+0x30}
      - {series: 'muster_job_state{job_id="c", job_name="paused", state="RUNNING"}', values: 0+0x30}
      - {series: 'muster_job_step{job_id="c", job_name="paused"}', values: 7+0x30}
    alert_rule_test:
      - alertname: MusterJobStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_id: a, job_name: stuck, severity: critical}
            exp_annotations: {summary: "Job stuck is running, but has finished no step for 15 minutes."}
      - alertname: MusterLossNotFinite
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job_id: a, job_name: stuck, severity: critical}
            exp_annotations: {summary: The loss of job stuck is not finite.}
