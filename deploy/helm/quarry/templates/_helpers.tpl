{{- define "quarry.coordinator" -}}
{{ .Release.Name }}-coordinator
{{- end }}

{{- /* The name that the certificate must have. */}}
{{- define "quarry.host" -}}
{{ include "quarry.coordinator" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "quarry.secret" -}}
{{ .Values.secret | default (printf "%s-secrets" .Release.Name) }}
{{- end }}

{{- /* These two take a list: the root context and a component's name. */}}
{{- define "quarry.selector" -}}
app.kubernetes.io/name: quarry
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "quarry.metadata" -}}
{{- $root := first . -}}
name: {{ $root.Release.Name }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "quarry.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- /* Takes a list: the root context, and the coordinator's or a pool's values. */}}
{{- define "quarry.pod" -}}
automountServiceAccountToken: false
# Kubernetes would otherwise add variables named QUARRY_*.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{ toYaml (pick (last .) "nodeSelector" "tolerations" "affinity") }}
{{- end }}

{{- define "quarry.container" -}}
{{- $image := .Values.image -}}
image: {{ required "set image.repository to an image built from deploy/Dockerfile" $image.repository }}:{{ $image.tag | default .Chart.AppVersion }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- /* Takes the same list as quarry.pod. */}}
{{- define "quarry.env" -}}
- {name: QUARRY_HOME, value: /var/lib/quarry/home}
{{- with (first .).Values.s3 }}
{{- if .url }}
{{- $secret := required "s3.url needs s3.secret" .secret }}
{{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
- name: {{ . }}
  valueFrom:
    secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}}
{{- end }}
{{- with .endpoint }}
- {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
{{- end }}
{{- with .region }}
- {name: AWS_REGION, value: {{ quote . }}}
{{- end }}
{{- end }}
{{- end }}
{{- with (last .).extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- /* The enabled pools, each laid over .Values.workers, as YAML. */}}
{{- define "quarry.pools" -}}
{{- $pools := dict }}
{{- range $name, $own := .Values.pools }}
{{- $pool := mergeOverwrite (deepCopy $.Values.workers) (deepCopy (default dict $own)) }}
{{- if $pool.enabled }}
{{- $_ := set $pools $name $pool }}
{{- end }}
{{- end }}
{{- toYaml $pools }}
{{- end }}
