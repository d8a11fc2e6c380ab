# Settings for one GPU in each worker. They have not been run on a GPU.
# From the repository's root:
#   kubectl apply -f examples/gan/job-gpu.yaml
#   kubectl wait --for=condition=Succeeded rtj/gan-gpu --timeout=1h
#   seawall fetch gan-gpu ./output
apiVersion: seawall.dev/v1alpha1
kind: ResilientTrainingJob
metadata:
  name: gan-gpu
spec:
  workers: {min: 2, max: 4}
  checkpoint:
    uri: s3://checkpoints/gan-gpu
    secretName: checkpoint-store
  template:
    spec:
      containers:
        - name: trainer
          # Any image with CUDA, PyTorch, scikit-learn, safetensors and the script.
          image: seawall-gan
          command: [python, examples/gan/train.py]
          args:
            - --steps=20000
            - --batch-size=512
            - --group-size=64
            - --width=1024
          resources:
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
