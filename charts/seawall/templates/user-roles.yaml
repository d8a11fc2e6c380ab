{{- if .Values.crds.install }}
{{- $rules := .Files.Get "files/rbac.yaml" | fromYaml }}
{{- range $role, $granted := dict "view" $rules.view "edit" (concat $rules.view $rules.edit) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: seawall-{{ $role }}
  labels:
    {{- include "seawall.labels" $ | nindent 4 }}
    {{- if $.Values.rbac.aggregateToDefaultRoles }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
    {{- end }}
rules: {{- toYaml $granted | nindent 2 }}
{{- end }}
{{- end }}
