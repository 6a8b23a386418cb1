# A toolchain image for `farm submit --image`. It needs only a python3 (3.10 or newer) with TensorRT,
# Polygraphy 0.53 and NumPy: farm mounts its own code into the container.
#
#   docker build -t trt-farm:10.16 --build-arg TENSORRT="tensorrt==10.16.*" .
#   docker build -t trt-farm:rtx --build-arg TENSORRT=tensorrt-rtx .
ARG PYTHON_IMAGE=python:3.12-slim
FROM ${PYTHON_IMAGE}
ARG TENSORRT=tensorrt
# Forward-compatible builds of classic TensorRT need its lean runtime, at the same version.
RUN case "${TENSORRT}" in tensorrt[-_]rtx*) lean= ;; *) lean="tensorrt-lean${TENSORRT#tensorrt}" ;; esac && \
    pip install --no-cache-dir "${TENSORRT}" ${lean:+"$lean"} "polygraphy==0.53.*" numpy
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
