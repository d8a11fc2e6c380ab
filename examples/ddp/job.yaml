# From the repository's root:
#   kubectl apply -f examples/ddp/job.yaml
#   kubectl wait --for=condition=Succeeded rtj/ddp --timeout=1h
apiVersion: seawall.dev/v1alpha1
kind: ResilientTrainingJob
metadata:
  name: ddp
spec:
  workers: {min: 2, max: 4}
  template:
    spec:
      containers:
        - name: trainer
          # Any image with PyTorch, scikit-learn and the script. The sandbox ignores it.
          image: seawall-ddp
          # The sandbox's nodes share a disk. On a cluster, mount a volume as job-gpu.yaml does.
          command: [torchrun, "--nnodes=2:4", --nproc_per_node=1, --rdzv_backend=c10d, examples/ddp/train.py]
          resources:
            requests: {cpu: 500m}
            limits: {memory: 1Gi}
