"""Putting side files, plugins, samples and calibration data into the store, before anything names them."""

from pathlib import Path

from farm.driver.resolve import ResolvedSubmit
from farm.driver.run import SubmitRun
from farm.errors import BadInput
from farm.store.store import Store, describe_file


def upload(run: SubmitRun) -> None:
    upload_files(run.resolved, run.store)


def upload_files(resolved: ResolvedSubmit, store: Store) -> None:
    files = [file for model in resolved.models for file in model.files]
    for plugins in (each for model in resolved.models for each in model.plugins.values()):
        files += (*plugins.for_build, *plugins.shipped)
    verified = (model.verify for model in resolved.models if model.verify)
    samples = [blob for each in verified for blob in (each.private_inputs, each.private_outputs) if blob]
    samples += (blob for model in resolved.models if model.calibration for blob in model.calibration.files)
    for blobs, private in ((files, False), (samples, True)):
        for digest in store.missing(blobs, private=private):
            path = Path(resolved.uploads[digest])
            if (blob := describe_file(path)).sha256 != digest:
                raise BadInput(f"{path} changed during the submit. Run it again.")
            store.put_file(path, blob=blob, private=private)
