name: Set up Seawall
description: Runs make setup with the CPU build of PyTorch, since the CUDA build would fill the runner's disk.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        python3 -m venv .venv
        pipx run uv pip install --python .venv/bin/python --torch-backend cpu --constraint constraints.txt torch
        make setup
