FROM nvidia/cuda:11.8.0-cudnn8-devel-ubuntu22.04

RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3-pip python-is-python3 \
 && rm -rf /var/lib/apt/lists/*

# The address of PyTorch's wheels for CUDA 11.8.
ARG TORCH_INDEX
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX:?}" "torch==2.5.*" \
 && pip install --no-cache-dir onnx==1.16.2 onnxruntime-training==1.19.2 pytest
