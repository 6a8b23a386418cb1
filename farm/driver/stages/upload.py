"""Putting side files, plugins and samples into the store, before any worker or manifest names them."""

from pathlib import Path

from farm.driver.resolve import ResolvedSubmit
from farm.driver.run import SubmitRun
from farm.errors import BadInput
from farm.store.store import Store, describe_file


def upload(run: SubmitRun) -> None:
    upload_files(run.resolved, run.store)


def upload_files(resolved: ResolvedSubmit, store: Store) -> None:
    files = [file for model in resolved.models for file in model.files]
    verified = (model.verify for model in resolved.models if model.verify)
    samples = (blob for verify in verified for blob in (verify.inputs, verify.outputs) if blob)
    for digest in store.missing([*files, *samples]):
        path = Path(resolved.uploads[digest])
        if (blob := describe_file(path)).sha256 != digest:
            raise BadInput(f"{path} changed during the submit. Run it again.")
        store.put_file(path, blob=blob)
