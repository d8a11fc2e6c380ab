{{- $monitoring := .Values.monitoring }}
{{- $labels := include "seawall.labels" . | fromYaml }}

{{- if $monitoring.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: seawall-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $monitoring.dashboards.namespace | default $.Release.Namespace | quote }}
  labels: {{- merge (dict) $monitoring.dashboards.labels $labels | toYaml | nindent 4 }}
data:
  # Grafana's sidecar puts every ConfigMap's files in one directory.
  seawall-{{ base $path }}: {{ $.Files.Get $path | fromJson | toRawJson | quote }}
{{- end }}
{{- end }}

{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: seawall
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $monitoring.serviceMonitor.labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "seawall.metricsSelector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitoring.serviceMonitor.interval | quote }}
{{- end }}

{{- if $monitoring.prometheusRule.enabled }}
{{- $runbook := $monitoring.prometheusRule.runbookUrl | default "docs/monitoring.md" }}
{{- $rules := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range (first $rules.groups).rules }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" $runbook (lower .alert)) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: seawall
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $monitoring.prometheusRule.labels $labels | toYaml | nindent 4 }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
