"""A real Kubernetes control plane and S3 server on loopback, with stand-in nodes."""
