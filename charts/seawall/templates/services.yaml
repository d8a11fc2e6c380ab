# Headless: only the Lease holder listens, so an agent resolves every replica and tries each.
apiVersion: v1
kind: Service
metadata:
  name: seawall-coordinator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "seawall.labels" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
spec:
  clusterIP: None
  selector: {{- include "seawall.selector" . | nindent 4 }}
  ports:
    - {name: coordinator, port: {{ include "seawall.coordinatorPort" . }}, targetPort: coordinator}
---
# Headless too: each replica has metrics of its own, and only the Lease holder's describe jobs.
apiVersion: v1
kind: Service
metadata:
  name: seawall-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "seawall.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector: {{- include "seawall.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ include "seawall.metricsPort" . }}, targetPort: metrics}
