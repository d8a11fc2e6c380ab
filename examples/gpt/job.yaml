# From the repository's root:
#   kubectl apply -f examples/gpt/job.yaml
#   kubectl wait --for=condition=Succeeded rtj/gpt --timeout=1h
#   seawall fetch gpt ./output
apiVersion: seawall.dev/v1alpha1
kind: ResilientTrainingJob
metadata:
  name: gpt
spec:
  workers: {min: 2, max: 4}
  checkpoint:
    uri: s3://checkpoints/gpt
    secretName: checkpoint-store
    intervalSeconds: 30
  template:
    spec:
      containers:
        - name: trainer
          # Any image with PyTorch, safetensors and the script. The sandbox ignores it.
          image: seawall-gpt
          command: [python, examples/gpt/train.py]
          resources:
            requests: {cpu: 500m}
            limits: {memory: 1Gi}
