# From the repository's root:
#   kubectl apply -f examples/gan/job.yaml
#   kubectl wait --for=condition=Succeeded rtj/gan --timeout=1h
#   seawall fetch gan ./output
apiVersion: seawall.dev/v1alpha1
kind: ResilientTrainingJob
metadata:
  name: gan
spec:
  workers: {min: 2, max: 4}
  checkpoint:
    uri: s3://checkpoints/gan
    secretName: checkpoint-store
    intervalSeconds: 30
  template:
    spec:
      containers:
        - name: trainer
          # Any image with PyTorch, scikit-learn, safetensors and the script. The sandbox ignores it.
          image: seawall-gan
          command: [python, examples/gan/train.py]
          resources:
            requests: {cpu: 500m}
            limits: {memory: 1Gi}
