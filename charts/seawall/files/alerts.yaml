# Generated from operator/seawall/telemetry by `make generate`. Do not edit.
groups:
- name: seawall
  rules:
  - alert: SeawallJobStalled
    expr: sum by (job_namespace, job_name) (max by (job_namespace, job_name, use) (seawall_time_seconds_total{use="training"})
      - max by (job_namespace, job_name, use) (seawall_time_seconds_total{use="training"} offset 5m)) == 0 and on
      (job_namespace, job_name) (seawall_job_phase{phase=~"Pending|Running|Recovering"} == 1)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A job has not trained for 20 minutes.
      description: '`seawall status -n {{ $labels.job_namespace }} {{ $labels.job_name }}` says what {{ $labels.job_namespace
        }}/{{ $labels.job_name }} waits for.'
      runbook_url: docs/monitoring.md#seawalljobstalled
  - alert: SeawallCheckpointOld
    expr: time() - (max by (job_namespace, job_name) (seawall_checkpoint_timestamp_seconds) or max by (job_namespace,
      job_name) (seawall_start_timestamp_seconds)) > 3 * max by (job_namespace, job_name) (seawall_checkpoint_interval_seconds)
      unless max by (job_namespace, job_name) (seawall_step) == max by (job_namespace, job_name) (seawall_checkpoint_step)
      and on (job_namespace, job_name) (seawall_job_phase{phase=~"Running"} == 1)
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: A job trains, but has missed three checkpoints.
      description: '{{ $labels.job_namespace }}/{{ $labels.job_name }} has saved nothing for {{ $value | humanizeDuration
        }}. `seawall status -n {{ $labels.job_namespace }} {{ $labels.job_name }}` shows the store''s error.'
      runbook_url: docs/monitoring.md#seawallcheckpointold
  - alert: SeawallGoodputLow
    expr: 0 < sum by (job_namespace, job_name) (max by (job_namespace, job_name, use) (seawall_time_seconds_total{use="training"})
      - max by (job_namespace, job_name, use) (seawall_time_seconds_total{use="training"} offset 1h)) / sum by (job_namespace,
      job_name) (max by (job_namespace, job_name, use) (seawall_time_seconds_total) - max by (job_namespace, job_name,
      use) (seawall_time_seconds_total offset 1h)) < 0.75 and on (job_namespace, job_name) (seawall_job_phase{phase=~"Pending|Running|Recovering"}
      == 1)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A job trained for less than 75% of the last hour.
      description: '{{ $labels.job_namespace }}/{{ $labels.job_name }} trained for {{ $value | humanizePercentage
        }} of the last hour. `seawall status -n {{ $labels.job_namespace }} {{ $labels.job_name }}` shows where
        the rest went.'
      runbook_url: docs/monitoring.md#seawallgoodputlow
  - alert: SeawallCrashLoop
    expr: round(sum by (job_namespace, job_name) (increase(seawall_failures_total{cause=~"Crash|Hang|HostOOM"}[30m])))
      >= 3
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: A job's script keeps crashing, hanging or running out of memory.
      description: '{{ $labels.job_namespace }}/{{ $labels.job_name }} did so {{ $value }} times in 30 minutes.
        `seawall status -n {{ $labels.job_namespace }} {{ $labels.job_name }}` shows the traceback.'
      runbook_url: docs/monitoring.md#seawallcrashloop
  - alert: SeawallOperatorAbsent
    expr: absent(seawall_operator_leader == 1)
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: No Seawall operator leads, or none is scraped.
      description: Healthy jobs train on, but none starts or recovers. Check the operator's pods and logs.
      runbook_url: docs/monitoring.md#seawalloperatorabsent
