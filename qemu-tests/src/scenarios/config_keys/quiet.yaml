debug: true
machine:
  files:
    - {path: /var/appended, op: append, content: second}
    - {path: /etc/nfsmount.conf, op: overwrite, permissions: 0o640, content: nfsvers=4.2}
    - {path: /etc/os-release, op: overwrite, content: the node keeps its own}
  sysctls: {net.core.somaxconn: "1234"}
  nodeLabels: {rack: a}
  nodeTaints: {slow: PreferNoSchedule}
  seccompProfiles:
    - name: no-mkdir.json
      value: {defaultAction: SCMP_ACT_ALLOW, syscalls: [{names: [mkdir, mkdirat], action: SCMP_ACT_ERRNO}]}
  pods:
    - apiVersion: v1
      kind: Pod
      metadata: {name: fixed, labels: {static: "yes"}}
      spec:
        terminationGracePeriodSeconds: 1
        containers: [{name: fixed, image: "corten.test/busybox:1", command: [sleep, "3600"]}]
  logging:
    destinations:
      - {endpoint: "tcp://127.0.0.1:5141", format: json_lines}
      - {endpoint: "udp://127.0.0.1:5140", format: json_lines, extraTags: {site: test}}
cluster:
  extraManifests: ["http://127.0.0.1:8081/nobody-listens.yaml", "http://127.0.0.1:8080/direct.yaml"]
  extraManifestHeaders: {Token: secret}
  inlineManifests:
    - name: broken
      contents: "{apiVersion: v1, kind: ConfigMap, metadata: {name: Bad_Name}}"
    - name: backwards
      contents: |
        {apiVersion: example.test/v1, kind: Widget, metadata: {name: first, namespace: made}, size: 1}
        ---
        apiVersion: apiextensions.k8s.io/v1
        kind: CustomResourceDefinition
        metadata: {name: widgets.example.test}
        spec:
          group: example.test
          scope: Namespaced
          names: {kind: Widget, plural: widgets}
          versions:
            - name: v1
              served: true
              storage: true
              schema: {openAPIV3Schema: {type: object, properties: {size: {type: integer}}}}
        ---
        {apiVersion: v1, kind: Namespace, metadata: {name: made}}
        ---
        {apiVersion: v1, kind: Namespace, metadata: {name: kube-public, labels: {stale: copy}}}
---
{apiVersion: v1alpha1, kind: EventSinkConfig, endpoint: "127.0.0.1:5141"}
