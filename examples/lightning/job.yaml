# From the repository's root:
#   kubectl apply -f examples/lightning/job.yaml
#   kubectl wait --for=condition=Succeeded rtj/lightning --timeout=1h
#   seawall fetch lightning ./output
apiVersion: seawall.dev/v1alpha1
kind: ResilientTrainingJob
metadata:
  name: lightning
spec:
  workers: {min: 2, max: 4}
  checkpoint:
    uri: s3://checkpoints/lightning
    secretName: checkpoint-store
    intervalSeconds: 30
  template:
    spec:
      containers:
        - name: trainer
          # Any image with PyTorch, lightning, scikit-learn, safetensors and the script. The sandbox ignores it.
          image: seawall-lightning
          command: [python, examples/lightning/train.py]
          resources:
            requests: {cpu: 500m}
            limits: {memory: 2Gi}
