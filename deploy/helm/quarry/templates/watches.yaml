{{- with .Values.watches }}
# A Secret, as a webhook's URL is one.
apiVersion: v1
kind: Secret
metadata:
  {{- include "quarry.metadata" (list $ "watches") | nindent 2 }}
data:
  {{- range $name, $watch := . }}
  {{ printf "%s.yaml" $name | quote }}: {{ ternary (toString $watch) (toYaml $watch) (kindIs "string" $watch) | b64enc }}
  {{- end }}
{{- end }}
