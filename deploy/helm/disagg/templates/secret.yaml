{{- $kept := (lookup "v1" "Secret" .Release.Namespace (printf "%s-keys" (include "disagg.name" .))).data | default dict }}
{{- $data := dict }}
{{- range $name, $secret := .Values.secrets }}
{{- if and $secret.value $secret.existingSecret }}
{{- fail (printf "give secrets.%s.value or secrets.%s.existingSecret, not both" $name $name) }}
{{- else if and (eq $name "clusterSecret") $secret.value (lt (len $secret.value) 16) }}
{{- fail "secrets.clusterSecret.value must have at least 16 characters" }}
{{- else if $secret.value }}
{{- $_ := set $data $secret.key (b64enc $secret.value) }}
{{- else if and (not $secret.existingSecret) (ne $name "hubToken") }}
{{- $_ := set $data $secret.key (get $kept $secret.key | default (randAlphaNum 48 | b64enc)) }}
{{- end }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "disagg.name" . }}-keys
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
