# Settings for one GPU in each worker. They have not been run on a GPU.
# From the repository's root:
#   kubectl apply -f examples/ddp/job-gpu.yaml
#   kubectl wait --for=condition=Succeeded rtj/ddp-gpu --timeout=1h
apiVersion: seawall.dev/v1alpha1
kind: ResilientTrainingJob
metadata:
  name: ddp-gpu
spec:
  workers: {min: 2, max: 4}
  template:
    spec:
      containers:
        - name: trainer
          # Any image with CUDA, PyTorch, scikit-learn and the script.
          image: seawall-ddp
          command: [torchrun, "--nnodes=2:4", --nproc_per_node=gpu, --rdzv_backend=c10d, examples/ddp/train.py]
          args:
            - --checkpoint=/shared/ddp.pt
            - --batch-size=128
            - --epochs=300
          resources:
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          volumeMounts:
            - {name: shared, mountPath: /shared}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: checkpoints} # ReadWriteMany
