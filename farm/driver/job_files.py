"""The files that a job file names beside its graphs: checked, hashed and uploaded."""

import os
import symtable
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from farm.builder.process import LOG_FILE
from farm.config.addresses import on_disk
from farm.config.models import LOCAL, EvaluateConfig, ModelConfig
from farm.deploy.names import naming_problem
from farm.driver.options import BuildOptions
from farm.errors import BadInput
from farm.graph.accuracy.shapes import ANALYSIS_VERSION
from farm.graph.info import Source
from farm.graph.sources.side_files import find_files
from farm.planner.data_set import Baseline, DataSet
from farm.planner.plugins import TargetPlugins, target_plugins
from farm.planner.quantisation import Calibration, can_calibrate
from farm.planner.recipe import profile_sizes
from farm.planner.targets import ResolvedTarget
from farm.records import Blob, Evaluation, Profile, SideFile, Verification
from farm.store.metadata import METADATA_FILE
from farm.store.store import describe_file
from farm.util.files import misplaced
from farm.util.hashing import hash_value
from farm.util.progress import Event, Progress
from farm.util.text import suggest

_SHOWN = 5


class JobFiles:
    """The files of one submit. `paths` has each that was asked for, by its hash."""

    def __init__(self, options: BuildOptions, progress: Progress) -> None:
        self.paths: dict[str, str] = {}
        self._options, self._progress = options, progress
        self._blobs: dict[str, Blob] = {}
        self._data: dict[tuple[str, str], DataSet] = {}

    def _blob(self, path: str) -> Blob:
        if path not in self._blobs:
            with reading(Path(path)):
                self._blobs[path] = describe_file(Path(path))
            self.paths[self._blobs[path].sha256] = path
        return self._blobs[path]

    def side_file(self, path: Path, plugin: bool = False) -> SideFile:
        return SideFile(**dict(self._blob(str(path))), name=path.name, plugin=plugin)

    def side_files(self, model: ModelConfig, commits: dict[str, str]) -> tuple[SideFile, ...]:
        """What the model's `files` stand for. `commits` has those of the repositories of its graphs."""
        found, folder = [], self._options.onnx_dir
        for listed in model.files:
            address = on_disk(listed, Path(folder).expanduser()) if folder else listed
            for name, path in find_files(address, commits, self._options.api_key, self._progress).items():
                found.append(SideFile(**dict(self._blob(str(path))), name=name))
        # Two patterns may match one file.
        files = tuple({(file.name, file.sha256): file for file in found}.values())
        require_portable_names(model.name, (file.name for file in files))
        return files

    def plugins(
        self,
        model: ModelConfig,
        files: Sequence[SideFile],
        targets: Iterable[ResolvedTarget],
        local: str | None,
    ) -> dict[str, TargetPlugins]:
        """The plugins share one folder with the model's other `files`."""

        def describe(paths: tuple[str, ...]) -> tuple[SideFile, ...]:
            plugins = tuple(self.side_file(Path(path), plugin=True) for path in paths)
            require_portable_names(model.name, (file.name for file in (*plugins, *files)))
            if any(file.name == LOG_FILE for file in plugins):
                raise BadInput(f'the name "{LOG_FILE}" is taken in the folder of a build. Rename the plugin.')
            return plugins

        return {
            target.config.name: target_plugins(
                model.builder.plugins,
                LOCAL if target.config.name == local else target.config.name,
                target,
                describe,
            )
            for target in targets
        }

    def calibration(self, model: ModelConfig, source: Source, precision: str) -> Calibration | None:
        if not model.calibration or not can_calibrate(source.info, precision):
            return None
        from farm.graph.accuracy.data_files import batch_inputs

        data = self._data_set(model.calibration, source)
        if len(data.files) < 2 and data.rows <= max(batch_inputs(source.info).values(), default=1):
            raise BadInput(
                f"{model.calibration} holds one sample, and another is needed to judge the result.\n"
                "Save more rows, or give a folder of files. A few hundred samples are usual."
            )
        return Calibration(data, model.verify.atol, model.verify.rtol)

    def baseline(self, model: ModelConfig, source: Source) -> Baseline | None:
        """`source` is the model's fp32 graph, if it has one."""
        if model.evaluate is None:
            return None
        if source.info.quantised:
            raise BadInput(
                f"evaluate measures against the fp32 graph, and this one is {source.info.precision}.\n"
                f"Give both:  onnx: {{{source.info.precision}: quantised.onnx, fp32: original.onnx}}"
            )
        return Baseline(source, self._data_set(model.evaluate.data, source))

    def verification(
        self, model: ModelConfig, source: Source, profiles: Sequence[Profile], baseline: Baseline | None
    ) -> Verification | None:
        verify = model.verify
        if verify.inputs:
            from farm.graph.accuracy.samples import read_samples

            read_samples(
                source.info, profiles, Path(verify.inputs), Path(verify.outputs) if verify.outputs else None
            )
        evaluate = model.evaluate
        found = Verification(
            private_inputs=self._blob(verify.inputs) if verify.inputs else None,
            private_outputs=self._blob(verify.outputs) if verify.outputs else None,
            atol=verify.atol,
            rtol=verify.rtol,
            evaluation=self._evaluation(evaluate, source, profiles, baseline)
            if evaluate and baseline
            else None,
        )
        return None if found == Verification() else found

    def _evaluation(
        self, asked: EvaluateConfig, source: Source, profiles: Sequence[Profile], baseline: Baseline
    ) -> Evaluation:
        from farm.graph.accuracy.data_files import DataFile

        own, right = (
            [t.name for t in (*each.info.inputs, *each.info.outputs)] for each in (source, baseline.source)
        )
        if set(own) != set(right):
            raise BadInput(
                f"evaluate: the fp32 graph has the inputs and outputs {right}, and this one {own}."
            )
        outputs = [tensor.name for tensor in source.info.outputs]
        if asked.output and asked.output not in outputs:
            raise BadInput(
                f'evaluate: the graph has no output "{asked.output}". {suggest(asked.output, outputs)}'
            )
        for blob in baseline.data.files:
            (file := DataFile(source.info, Path(self.paths[blob.sha256]))).profile_for(profiles)
            if asked.labels and asked.labels not in file.shapes:
                raise BadInput(
                    f'{file.shown}: has no array "{asked.labels}". {suggest(asked.labels, file.shapes)}'
                )
        path, _, function = (asked.function or "").rpartition(":")
        code = self._blob(path) if function else None
        if function:
            _require_function(path, function)
        parts = [
            baseline.source.sha256,
            baseline.data.digest,
            profile_sizes(tuple(profiles)),
            ANALYSIS_VERSION,
        ]
        return Evaluation(
            baseline=hash_value(["baseline", *parts]),
            limits=asked.limits,
            labels=asked.labels,
            output=asked.output,
            function=function or None,
            private_code=code,
        )

    def _data_set(self, path: str, source: Source) -> DataSet:
        """A file that is there twice counts once, or its samples would be both used and held out."""
        from farm.graph.accuracy.data_files import DataFile

        if (path, source.sha256) not in self._data:
            blobs, rows = {}, 0
            for file in self._npz_files(Path(path)):
                if (blob := self._blob(str(file))).sha256 not in blobs:
                    blobs[blob.sha256] = blob, str(file.relative_to(Path(path).parent))
                    rows += sum(batch.rows for batch in DataFile(source.info, file).batches(1, 16))
            files, names = zip(*map(blobs.__getitem__, sorted(blobs)), strict=True)
            self._data[path, source.sha256] = DataSet(files, names, rows)
        return self._data[path, source.sha256]

    def _npz_files(self, path: Path) -> list[Path]:
        found = sorted(_below(path, set())) if path.is_dir() else [path]
        files = [file for file in found if file.suffix.lower() == ".npz" or file == path]
        if not files:
            raise BadInput(
                f"the folder {path} has no .npz file.\nWrite some with:  numpy.savez(file, **{{name: array}})"
            )
        if others := [
            str(file.relative_to(path)) for file in found if file.suffix.lower() != ".npz" and file != path
        ]:
            more = f" and {len(others) - _SHOWN} more" if len(others) > _SHOWN else ""
            listed = f"{', '.join(others[:_SHOWN])}{more}"
            self._progress(Event("warning", f"{path}: only .npz files are read, and not {listed}."))
        return files


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A file that the user named and that cannot be read is bad input."""
    try:
        yield
    except OSError as error:
        raise BadInput(
            f"{path} cannot be read: {error.strerror}.\n{misplaced(path) or ''}".strip()
        ) from error


def require_portable_names(model: str, files: Iterable[str]) -> None:
    if problem := naming_problem(model, (METADATA_FILE, *files)):
        raise BadInput(f"{problem}. Rename it.")


def _below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The files in and below a folder, also through links. Archivers leave hidden ones, which are no data."""
    seen.add(folder.resolve())
    with reading(folder):
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for path in (folder / name for name in names):
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _below(path, seen)


def _require_function(path: str, name: str) -> None:
    """The file is not run here, as it may import what only the nodes have."""
    try:
        names = symtable.symtable(Path(path).read_text("utf-8-sig"), path, "exec").get_identifiers()
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"{path} is not Python that can be run: {error}.") from error
    if name not in names:
        raise BadInput(f'{path} has no function "{name}". {suggest(name, names)}')
