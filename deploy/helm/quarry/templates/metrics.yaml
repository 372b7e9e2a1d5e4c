{{- $self := list . "metrics" }}
# Apart from the coordinator's Service, which may be a public load balancer.
apiVersion: v1
kind: Service
metadata:
  {{- include "quarry.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "quarry.selector" (list . "coordinator") | nindent 4 }}
  ports:
    - {name: metrics, port: 7464, targetPort: metrics}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- $metadata := include "quarry.metadata" $self | fromYaml }}
  {{- merge $metadata (dict "labels" .Values.serviceMonitor.labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "quarry.selector" $self | nindent 6 }}
  endpoints:
    - port: metrics
      scheme: https
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "quarry.secret" . }}, key: monitor.token}
      tlsConfig:
        serverName: {{ include "quarry.host" . }}
        ca:
          secret: {name: {{ include "quarry.secret" . }}, key: ca.pem}
{{- end }}
