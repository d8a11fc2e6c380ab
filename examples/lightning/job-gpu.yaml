# Settings for one GPU in each worker. They have not been run on a GPU.
# From the repository's root:
#   kubectl apply -f examples/lightning/job-gpu.yaml
#   kubectl wait --for=condition=Succeeded rtj/lightning-gpu --timeout=1h
#   seawall fetch lightning-gpu ./output
apiVersion: seawall.dev/v1alpha1
kind: ResilientTrainingJob
metadata:
  name: lightning-gpu
spec:
  workers: {min: 2, max: 4}
  checkpoint:
    uri: s3://checkpoints/lightning-gpu
    secretName: checkpoint-store
  template:
    spec:
      containers:
        - name: trainer
          # Any image with CUDA, PyTorch, lightning, scikit-learn, safetensors and the script.
          image: seawall-lightning
          command: [python, examples/lightning/train.py]
          args:
            - --precision=bf16-mixed
            - --width=2048
          resources:
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
