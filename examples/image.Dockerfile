# An image with its engine inside. A build has no GPU, so --target says which engine.
# From the root of this repository:
#
#   docker build -f examples/image.Dockerfile --secret id=aws,src=$HOME/.aws/credentials \
#       --build-arg SERVER_IMAGE=your-server --no-cache-filter pull .
#
# Without --no-cache-filter, Docker would reuse its old pull after the channel has moved.
ARG SERVER_IMAGE
ARG PYTHON_IMAGE=python:3.12-slim

FROM ${PYTHON_IMAGE} AS farm
COPY pyproject.toml README.md /src/
COPY farm /src/farm
RUN pip install --no-cache-dir /src

FROM farm AS pull
ARG FARM_STORE=s3://engines/prod
RUN --mount=type=secret,id=aws,target=/root/.aws/credentials \
    farm pull minilm --channel prod --target l4 --out /engines

FROM ${SERVER_IMAGE}
COPY --from=pull /engines /engines
