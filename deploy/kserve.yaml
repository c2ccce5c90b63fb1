# Triton's HTTP protocol is KServe's v2. The claim holds a repository that `triptych export` made on
# the same kind of GPU.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: triptych
  annotations:
    prometheus.kserve.io/port: "8002"
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 4
    timeout: 600
    terminationGracePeriodSeconds: 90
    containers:
      - name: kserve-container
        image: triptych:latest
        command: [triptych, serve]
        args: [/mnt/models, --host=0.0.0.0, --http-port=8080, --api-port=0, --drain-delay=10, --drain-timeout=60]
        env:
          - {name: STORAGE_URI, value: "pvc://triptych-models/models"}
          - {name: PROTOCOL, value: v2}
          # Where this Secret exists, callers must send its key as a bearer token.
          - name: TRIPTYCH_API_KEY
            valueFrom:
              secretKeyRef: {name: triptych, key: TRIPTYCH_API_KEY, optional: true}
        ports:
          - {containerPort: 8080, protocol: TCP}
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8080}
        resources:
          requests: {cpu: "2", memory: 8Gi}
          limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
    volumes:
      - name: shm
        emptyDir: {medium: Memory, sizeLimit: 2Gi}
