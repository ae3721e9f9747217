machine:
  env: {http_proxy: "http://127.0.0.1:8080", HTTPS_PROXY: "http://127.0.0.1:8080"}
  files:
    - {path: /var/lib/tokens/tokens.csv, op: create, permissions: 0o600, content: "letmein,stranger,1\n"}
    - {path: /opt/kubelet/credentialproviders/test-provider, op: create, permissions: 0o755, content: no program}
    - path: /etc/cri/conf.d/20-customization.part
      op: create
      content: |
        [plugins."io.containerd.cri.v1.runtime"]
          enable_unprivileged_ports = false
  baseRuntimeSpecOverrides:
    process: {rlimits: [{type: RLIMIT_NOFILE, hard: 4321, soft: 4321}]}
  kubelet:
    extraMounts:
      - {source: /var/lib/tokens, destination: /vendor, type: bind, options: [bind, rshared, rw]}
    credentialProviderConfig:
      providers:
        - &provider
          name: test-provider
          apiVersion: credentialprovider.kubelet.k8s.io/v1
          matchImages: [registry.test]
          defaultCacheDuration: 1m
        - {<<: *provider, name: not-installed}
cluster:
  extraManifests: ["http://manifests.test/proxied.yaml"]
  apiServer:
    extraArgs: {token-auth-file: /etc/tokens/tokens.csv}
    extraVolumes: [{hostPath: /var/lib/tokens, mountPath: /etc/tokens, readonly: true}]
    authorizationConfig: [{type: AlwaysAllow, name: alwaysallow}]
  scheduler:
    resources: {requests: {cpu: 250m}, limits: {cpu: 1, memory: 512Mi}}
    config:
      profiles: [{schedulerName: default-scheduler}, {schedulerName: second}]
