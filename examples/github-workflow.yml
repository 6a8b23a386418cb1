# docs/tutorial.md as a GitHub Actions workflow. Copy it to .github/workflows/ in the repository with your job files.
#
# A push builds into the channel "latest" and shows what would change. Once a reviewer of the environment "prod"
# agrees, that very build is promoted. To roll prod back, run the workflow by hand and give a reason.
# Devices follow with:  farm pull MODEL --channel prod --trust release.pub --out engines --watch
#
# Set up once:
#   farm keygen release    Commit release.pub, and keep the file release in the secret FARM_SIGN_KEY.
#   FARM_PACKAGE           A variable with the address of trt-farm: a wheel's, or git+https://...@COMMIT.
#   FARM_STORE             A variable like s3://engines/farm.
#   AWS_ROLE, AWS_REGION   Variables for a role with a builder's rights (docs/store.md) that trusts this repository.
#                          Raise its limit:  aws iam update-role --role-name NAME --max-session-duration 21600
#   prod                   An environment with required reviewers.
name: engines

on:
  push:
    branches: [main]
    paths: ["jobs/**", "**.onnx"]
  workflow_dispatch:
    inputs:
      reason:
        description: Why prod goes back to its previous release
        required: true

permissions:
  contents: read
  id-token: write

defaults:
  run:
    shell: bash # which also fails a step if the start of a pipe fails

env:
  FARM_PACKAGE: ${{ vars.FARM_PACKAGE }}
  FARM_STORE: ${{ vars.FARM_STORE }}
  FARM_TRUST: release.pub

jobs:
  build:
    if: github.event_name == 'push'
    runs-on: ubuntu-latest # TensorRT-RTX builds with no GPU
    timeout-minutes: 360
    concurrency: build # one at a time, so that an older commit cannot finish last
    outputs:
      step: ${{ steps.submit.outputs.step }}
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install "trt-farm[build,rtx] @ $FARM_PACKAGE"
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: ${{ vars.AWS_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
          role-duration-seconds: 21600 # as long as the job may run; the default is an hour
      - name: Build what changed
        id: submit
        env:
          KEY: ${{ secrets.FARM_SIGN_KEY }}
        # `build` is `submit` without Ray. For a cluster, write:  farm submit --address HOST:PORT
        run: |
          (umask 077 && echo "$KEY" > "$RUNNER_TEMP/key")
          step=$(farm build --models all --label "commit=$GITHUB_SHA" --sign-key "$RUNNER_TEMP/key" --json | jq .sequence)
          echo "step=$step" >> "$GITHUB_OUTPUT"
          farm diff prod "latest@$step" | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"

  release:
    needs: build
    runs-on: ubuntu-latest
    environment: prod
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install "trt-farm @ $FARM_PACKAGE"
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: ${{ vars.AWS_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - name: Promote the build that was reviewed
        env:
          KEY: ${{ secrets.FARM_SIGN_KEY }}
          STEP: ${{ needs.build.outputs.step }}
        # With GPUs in the build, add to the promotion:  --require-check compared
        run: |
          (umask 077 && echo "$KEY" > "$RUNNER_TEMP/key")
          farm promote "latest@$STEP" prod --label "ci=$GITHUB_RUN_ID" --sign-key "$RUNNER_TEMP/key"
      - name: Pull as a device would
        run: farm pull '*' --channel prod --target desktop

  rollback:
    if: github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    environment: prod
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install "trt-farm @ $FARM_PACKAGE"
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: ${{ vars.AWS_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - name: Undo the last release
        env:
          KEY: ${{ secrets.FARM_SIGN_KEY }}
          REASON: ${{ inputs.reason }}
        run: |
          (umask 077 && echo "$KEY" > "$RUNNER_TEMP/key")
          farm rollback --channel prod --message "$REASON" --sign-key "$RUNNER_TEMP/key"
