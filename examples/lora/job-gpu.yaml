# Settings for one GPU in each worker. They have not been run on a GPU.
# From the repository's root:
#   kubectl apply -f examples/lora/job-gpu.yaml
#   kubectl wait --for=condition=Succeeded rtj/lora-gpu --timeout=1h
#   seawall fetch lora-gpu ./output
apiVersion: seawall.dev/v1alpha1
kind: ResilientTrainingJob
metadata:
  name: lora-gpu
spec:
  workers: {min: 2, max: 4}
  checkpoint:
    uri: s3://checkpoints/lora-gpu
    secretName: checkpoint-store
  template:
    spec:
      containers:
        - name: trainer
          # Any image with CUDA, PyTorch, transformers, accelerate, peft and the script.
          image: seawall-lora
          command: [python, examples/lora/train.py]
          args:
            - --bf16
            - --samples=100000
            - --context=128
            - --epochs=5
            - --batch-size=48
            - --micro-batch-size=24
          resources:
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
