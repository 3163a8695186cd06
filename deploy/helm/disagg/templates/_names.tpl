{{/* KubeRay takes names of up to 53 characters. */}}
{{- define "disagg.name" -}}
{{- $name := contains "disagg" .Release.Name | ternary .Release.Name (printf "%s-disagg" .Release.Name) -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,52}$" $name) -}}
{{- fail (printf "KubeRay refuses the name %s: start with a letter, use no dot, and keep to 53 characters" $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "disagg.labels" -}}
app.kubernetes.io/name: disagg
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "disagg.image" -}}
{{- $build := get (dict "nvidia" "cuda" "amd" "rocm" "cpu" "cpu") .Values.accelerator -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion $build) }}
{{- end }}

{{- define "disagg.gatewaySelector" -}}
disagg/fleet: {{ include "disagg.name" . }}
app.kubernetes.io/component: gateway
{{- end }}

{{/* Takes the root and a key of .Values.secrets. */}}
{{- define "disagg.secretKeyRef" -}}
{{- $secret := get (first .).Values.secrets (last .) -}}
name: {{ $secret.existingSecret | default (printf "%s-keys" (include "disagg.name" (first .))) }}
key: {{ $secret.key }}
{{- end }}

{{/* Takes the root, a value of auto, true or false, and a kind. */}}
{{- define "disagg.monitors" -}}
{{- $wish := toString (index . 1) -}}
{{- $present := (first .).Capabilities.APIVersions.Has (printf "monitoring.coreos.com/v1/%s" (last .)) -}}
{{- if or (eq $wish "true") (and (eq $wish "auto") $present) }}true{{ end -}}
{{- end }}
