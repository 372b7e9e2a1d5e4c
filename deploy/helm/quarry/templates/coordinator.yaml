{{- $self := list . "coordinator" }}
{{- $values := .Values.coordinator }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "quarry.metadata" $self | nindent 2 }}
spec:
  # The ledger has one writer. Workers wait while it restarts.
  replicas: 1
  serviceName: {{ include "quarry.coordinator" . }}
  selector:
    matchLabels:
      {{- include "quarry.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "quarry.selector" $self | nindent 8 }}
      annotations:
        # Watches are read at the start, so a change must restart it.
        checksum/watches: {{ toJson .Values.watches | sha256sum }}
    spec:
      {{- include "quarry.pod" (list . $values) | nindent 6 }}
      containers:
        - name: coordinator
          {{- include "quarry.container" . | nindent 10 }}
          args:
            - coordinator
            - --json
            - --listen=0.0.0.0:7463
            - --metrics=0.0.0.0:7464
            - --secrets=/etc/quarry/secrets
            {{- with .Values.s3.url }}
            - {{ printf "--store=%s" . | quote }}
            {{- end }}
            {{- with $values.storeLimit }}
            - --store-limit={{ . }}
            {{- end }}
            {{- range $name, $_ := .Values.watches }}
            - {{ printf "--watch=/etc/quarry/watches/%s.yaml" $name | quote }}
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: HF_HOME, value: /var/lib/quarry/hub}
            {{- with .Values.hub.secret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: HF_TOKEN}
            {{- end }}
            {{- include "quarry.env" (list . $values) | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7463}
            - {name: metrics, containerPort: 7464}
          # The kubelet's own gRPC probe cannot use TLS.
          startupProbe:
            exec: {command: [quarry, health]}
            timeoutSeconds: 10
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            exec: {command: [quarry, health]}
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [quarry, health]}
            timeoutSeconds: 10
            periodSeconds: 20
            failureThreshold: 6
          resources:
            {{- toYaml $values.resources | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/quarry}
            - {name: secrets, mountPath: /etc/quarry/secrets, readOnly: true}
            {{- if .Values.watches }}
            - {name: watches, mountPath: /etc/quarry/watches, readOnly: true}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret:
            secretName: {{ include "quarry.secret" . }}
            defaultMode: 288 # 0440
        {{- if .Values.watches }}
        - name: watches
          secret:
            secretName: {{ .Release.Name }}-watches
            defaultMode: 288
        {{- end }}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ $values.volume.size }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "quarry.metadata" $self | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "quarry.selector" $self | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc}
