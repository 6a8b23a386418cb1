# An image with its engine inside. A build has no GPU, so --target says which engine.
# From the root of this repository:
#
#   docker build -f examples/image.Dockerfile --secret id=aws,src=$HOME/.aws/credentials \
#       --build-arg SERVER_IMAGE=your-server \
#       --build-arg MANIFEST=$(farm ls --store s3://engines/prod --channel prod --json | jq -r .manifest) .
#
# The release is named by its digest. With a channel, Docker would reuse its old pull after a promotion or a rollback.
ARG SERVER_IMAGE
ARG PYTHON_IMAGE=python:3.12-slim

FROM ${PYTHON_IMAGE} AS farm
COPY pyproject.toml README.md /src/
COPY farm /src/farm
RUN pip install --no-cache-dir /src

FROM farm AS pull
ARG FARM_STORE=s3://engines/prod
ARG MANIFEST
RUN --mount=type=secret,id=aws,target=/root/.aws/credentials \
    farm pull minilm --manifest "${MANIFEST:?is the digest of the release}" --target l4 --out /engines

FROM ${SERVER_IMAGE}
COPY --from=pull /engines /engines
