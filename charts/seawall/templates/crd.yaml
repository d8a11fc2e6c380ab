{{- /* A template, since Helm never upgrades what is in crds/. Deleting the CRD would delete every job. */}}
{{- if .Values.crds.install }}
{{- $crd := .Files.Get "files/crd.yaml" | fromYaml }}
{{- $ours := dict "labels" (include "seawall.labels" . | fromYaml) "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- $_ := merge $crd.metadata $ours }}
{{ toYaml $crd }}
{{- end }}
