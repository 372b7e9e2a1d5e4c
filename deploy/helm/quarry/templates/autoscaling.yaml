{{- if .Values.autoscaling.enabled }}
{{- $pools := include "quarry.pools" . | fromYaml }}
{{- $devices := dict }}
{{- range $name, $pool := $pools }}
{{- $_ := set $devices $name (eq $pool.device "cpu" | ternary "cpu" "gpu") }}
{{- end }}
{{- $mixed := values $devices | uniq | len | lt 1 }}
{{- range $name, $pool := $pools }}
{{- /* Running jobs count too, or busy workers would be stopped as soon as the queue is empty. */}}
{{- $jobs := printf `namespace="%s",service="%s-metrics",state=~"ready|running"` $.Release.Namespace $.Release.Name }}
{{- /* With one kind of worker, every job is theirs. */}}
{{- if $mixed }}
{{- $jobs = printf `%s,device="%s"` $jobs (get $devices $name) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "quarry.metadata" (list $ (printf "worker-%s" $name)) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $.Release.Name }}-worker-{{ $name }}
  minReplicaCount: {{ $pool.minReplicas }}
  maxReplicaCount: {{ $pool.maxReplicas }}
  cooldownPeriod: {{ $.Values.autoscaling.cooldown }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ min $.Values.autoscaling.cooldown 3600 }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling needs autoscaling.prometheus" $.Values.autoscaling.prometheus | quote }}
        query: {{ printf "sum(quarry_jobs{%s})" $jobs | quote }}
        threshold: "1"
        # A coordinator that is restarting does not mean an empty queue.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
