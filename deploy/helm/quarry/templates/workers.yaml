{{- range $name, $pool := include "quarry.pools" . | fromYaml }}
{{- $self := list $ (printf "worker-%s" $name) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "quarry.metadata" $self | nindent 2 }}
spec:
  {{- if not $.Values.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  # A new pod may need the GPU or the memory that an old one holds.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  selector:
    matchLabels:
      {{- include "quarry.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "quarry.selector" $self | nindent 8 }}
    spec:
      {{- include "quarry.pod" (list $ $pool) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $pool.drain 15 }}
      containers:
        # No probes: a worker serves nothing, and the coordinator takes a silent one's job away.
        - name: worker
          {{- include "quarry.container" $ | nindent 10 }}
          args:
            - worker
            - --json
            - --device={{ $pool.device }}
            - --threads={{ $pool.threads }}
            - --drain={{ $pool.drain }}
            - --cache-limit={{ $pool.cache.limit }}
            {{- range $pool.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: QUARRY_COORDINATOR, value: "{{ include "quarry.host" $ }}:{{ $.Values.service.port }}"}
            - {name: QUARRY_CA, value: /etc/quarry/secrets/ca.pem}
            - {name: QUARRY_TOKEN_FILE, value: /etc/quarry/secrets/worker.token}
            {{- include "quarry.env" (list $ $pool) | nindent 12 }}
          resources:
            {{- $cpus := dict "requests" (dict "cpu" $pool.threads) }}
            {{- mergeOverwrite $cpus $pool.resources | toYaml | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /var/lib/quarry}
            - {name: secrets, mountPath: /etc/quarry/secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          emptyDir: {sizeLimit: {{ $pool.cache.volumeSize }}}
        - name: secrets
          secret:
            secretName: {{ include "quarry.secret" $ }}
            defaultMode: 288 # 0440
            items:
              - {key: ca.pem, path: ca.pem}
              - {key: worker.token, path: worker.token}
        - {name: tmp, emptyDir: {}}
{{- end }}
