# Settings for one GPU in each worker. They have not been run on a GPU.
# From the repository's root:
#   kubectl apply -f examples/gpt/job-gpu.yaml
#   kubectl wait --for=condition=Succeeded rtj/gpt-gpu --timeout=1h
#   seawall fetch gpt-gpu ./output
apiVersion: seawall.dev/v1alpha1
kind: ResilientTrainingJob
metadata:
  name: gpt-gpu
spec:
  workers: {min: 2, max: 4}
  checkpoint:
    uri: s3://checkpoints/gpt-gpu
    secretName: checkpoint-store
  template:
    spec:
      containers:
        - name: trainer
          # Any image with CUDA, PyTorch, safetensors and the script. torch.compile needs a C compiler.
          image: seawall-gpt
          command: [python, examples/gpt/train.py]
          args:
            - --bf16
            - --compile
            - --steps=5000
            - --batch-size=256
            - --rate=6e-4
            - --context=256
            - --width=384
            - --layers=6
          resources:
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
