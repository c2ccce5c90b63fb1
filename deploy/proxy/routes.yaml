# Traefik reads this as a Go template. REPLICAS is a list, with commas, of HOST:API:HTTP:GRPC ports.
# Each request is balanced, so one gRPC connection uses every replica.
{{- $kinds := list "api" "http" "grpc" }}
http:
  routers:
    {{- range $kinds }}
    {{ . }}:
      entryPoints: [{{ . }}]
      rule: PathPrefix(`/`)
      middlewares: [unsent]
      service: {{ . }}
    {{- end }}

  middlewares:
    # Only a request that never reached a replica goes to another.
    unsent:
      retry:
        attempts: 3

  services:
    {{- $replicas := splitList "," (env "REPLICAS") }}
    {{- range $index, $kind := $kinds }}
    {{ $kind }}:
      weighted:
        healthCheck: {}
        services:
          {{- range $number, $_ := $replicas }}
          - name: {{ $kind }}-{{ $number }}
            weight: 1
          {{- end }}
    {{- range $number, $replica := $replicas }}
    {{- $parts := splitList ":" $replica }}
    {{ $kind }}-{{ $number }}:
      loadBalancer:
        servers:
          - url: {{ eq $kind "grpc" | ternary "h2c" "http" }}://{{ first $parts }}:{{ index $parts (add1 $index) }}
        # The API's /health fails as soon as a replica starts to drain. Triton's does not.
        healthCheck:
          scheme: http
          port: {{ index $parts 1 }}
          path: /health
          interval: 1s
          timeout: 3s
    {{- end }}
    {{- end }}
