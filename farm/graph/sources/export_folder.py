"""What an exporter left in a folder or a repository: a graph for each part, side files and configs."""

import glob
import json
import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from farm.errors import BadInput
from farm.graph.sources.hub import HubFolder
from farm.graph.sources.s3 import BucketFolder
from farm.graph.sources.side_files import find_files
from farm.util.progress import Progress
from farm.util.text import read_bytes

# How exporters and quantisers mark another copy of a graph, in the name of its file or of its folder.
_VARIANT = re.compile(
    r"(?:^|[_.-])(fp32|fp16|bf16|fp[48]|q?u?int[48](f16)?|q\d(f16)?|bnb4|quanti[sz]ed|optimi[sz]ed|merged"
    r"|(?<=[_.-])(quant$|opt$|O[1-4]|sim(plified)?$|slim$))(?P<tail>[_.-].*)?$",
    re.IGNORECASE,
)
# How a training run or a Triton repository names the versions of one graph.
_VERSION_FOLDER = re.compile(r"(v|checkpoint|epoch|step)?[_-]?\d+", re.IGNORECASE)
_VERSION_FILE = re.compile(r"best|last|epoch[_-]?\d+", re.IGNORECASE)
# The farm converts an fp32 graph itself. Optimum's merged decoder does not build.
_PREFERRED = ("", "fp32", "fp16", "bf16")
_TEXT = re.compile(r"(?<!\.index)\.(json|txt|jinja|model|spm|tiktoken|codes|names)$", re.IGNORECASE)
# Devices may read side files, and a folder may also hold data or keys. So only known names are shipped.
_SIDE_FILE = re.compile(
    r"config|tokenizer|tokens|vocab|merges|s(entence)?piece|bpe|normalizer|template|modules|model_index"
    r"|label|classes|dict|\.(onnx\.json|spm|tiktoken|names)$",
    re.IGNORECASE,
)
_UNSHIPPED = (".onnx", ".yaml", ".yml")
_CONFIGS = ("config.json", "preprocessor_config.json", "tokenizer_config.json")


@dataclass(frozen=True)
class ExportFolder:
    """A folder on this machine, the hub or S3. `names` are the paths of its files, from there on."""

    root: str
    names: tuple[str, ...]
    token: str | None = field(repr=False)
    progress: Progress

    def address(self, name: str) -> str:
        return f"{self.root}/{name}"

    def pattern(self, name: str) -> str:
        """The item of `files` that stands for this file alone. On a disk, its own path does."""
        return self.address(glob.escape(name) if "://" in self.root else name)

    def read(self, name: str) -> dict[str, Any]:
        if name not in self.names:
            return {}
        (path,) = find_files(self.pattern(name), {}, self.token, self.progress).values()
        try:
            if isinstance(config := json.loads(read_bytes(path, limit=64 << 20)), dict):
                return config
        except (ValueError, RecursionError):
            pass
        raise BadInput(f"{self.address(name)}: is not a JSON object.\nExport or download it again.")

    def configs(self, graph: str) -> dict[str, dict[str, Any]]:
        """The nearest config of each kind. In a pipeline, text_encoder_2 goes with tokenizer_2."""
        own = posixpath.dirname(graph)
        places = [own, own.replace("text_encoder", "tokenizer"), *_above(own)]
        paths = {kind: [posixpath.join(place, kind) for place in places] for kind in _CONFIGS}
        return {kind: self.read(next((p for p in paths[kind] if p in self.names), "")) for kind in _CONFIGS}

    def parts(self) -> dict[str, str]:
        """The best graph of each part: those at the top or, if there are none, those one folder down."""
        graphs = [_GraphName.named(name) for name in self.names if name.lower().endswith(".onnx")]
        if not graphs:
            return {}
        depth = min(len(graph.steps) for graph in graphs)
        if depth > 2:
            inner = self.address(posixpath.dirname(graphs[0].name))
            raise BadInput(f"{self.root}: its graphs lie deep in folders.\nName one of those, like {inner}")
        graphs = [graph for graph in graphs if len(graph.steps) == depth]
        is_one_folder = len({graph.steps[0] for graph in graphs}) == 1
        without_tail = {graph.steps for graph in graphs if not graph.tail}
        best: dict[str, str] = {}
        for graph in sorted(graphs, key=_GraphName.preference):
            # model_qint8_avx512 is a copy of the model beside it, but whisper_int8_encoder is an encoder.
            tail = "" if graph.steps in without_tail else graph.tail
            steps = graph.steps[-1:] if is_one_folder else graph.steps
            best.setdefault(_part_name([*steps, tail]), graph.name)
        return dict(sorted(best.items()))

    def side_files(self, graphs: Iterable[str]) -> list[str]:
        """What lies beside all these graphs or above them, and folders such as tokenizer/."""
        places = _above(posixpath.commonpath([posixpath.dirname(graph) for graph in graphs]))
        found = {posixpath.basename(name): name for place in reversed(places) for name in self.beside(place)}
        inside = defaultdict(list)
        for name in (name for name in self.names if "/" in name):
            inside[name.partition("/")[0]].append(name)
        folders = [
            f"{folder}/"
            for folder, names in inside.items()
            if self.beside(folder) == names
            and ("tokenizer" in folder or any(name.endswith("config.json") for name in names))
        ]
        return sorted(found.values()) + folders

    def beside(self, place: str) -> list[str]:
        """The side files directly in one folder."""
        here = (name for name in self.names if posixpath.dirname(name) == place and _TEXT.search(name))
        return [name for name in here if _SIDE_FILE.search(posixpath.basename(name))]

    def others(self, taken: Iterable[str]) -> list[str]:
        """The graphs and text files that a job file with `taken` leaves out."""
        shipped = tuple(taken)
        names = (name for name in self.names if name.lower().endswith(_UNSHIPPED) or _TEXT.search(name))
        return [name for name in names if name not in shipped and f"{name.partition('/')[0]}/" not in shipped]


def list_folder(address: str, token: str | None, progress: Progress, depth: int = 3) -> ExportFolder:
    """It has no names if there is no such folder. A folder onnx/ brings the side files that lie above it."""
    root = address.rstrip("/")
    if "://" in root:
        remote = BucketFolder(f"{root}/*") if root.startswith("s3://") else HubFolder(f"{root}/*", token)
        names = [name for name in remote.names() if "/." not in f"/{name}"]
    else:
        found = (name for down in range(depth) for name in glob.glob("*" + "/*" * down, root_dir=address))
        names = [Path(name).as_posix() for name in found if not os.path.isdir(Path(address, name))]
    folder = ExportFolder(root, tuple(sorted(names)), token, progress)
    parent, last = posixpath.split(root) if "://" in root else os.path.split(root)
    is_top = "://" in root and root.count("/") < (3 if root.startswith("s3://") else 4)
    if last != "onnx" or is_top or not names or folder.beside(""):
        return folder
    above = list_folder(parent, token, progress, depth=1)
    return replace(above, names=(*above.beside(""), *(f"onnx/{name}" for name in folder.names)))


def _above(place: str) -> list[str]:
    """A folder and those that hold it, the nearest first."""
    return [place, *_above(posixpath.dirname(place))] if place else [""]


@dataclass(frozen=True)
class _GraphName:
    """`steps` are the folders and the stem of `name`, without what tells copies of a graph apart.

    That is a `variant`, like fp16, which a `tail` of other words may follow, or a `version`. A graph with no
    version, such as the final one above its checkpoints, counts as the latest.
    """

    name: str
    steps: tuple[str, ...]
    variant: str
    tail: str
    version: float

    @classmethod
    def named(cls, name: str) -> "_GraphName":
        written = name[: -len(".onnx")].split("/")
        marks = list(map(_VARIANT.search, written))
        variant = next((mark[1].lower() for mark in reversed(marks) if mark), "")
        tail = _VARIANT.sub("", marks[-1]["tail"] or "") if marks[-1] else ""
        *folders, stem = (_VARIANT.sub("", step) for step in written)
        versions = [*filter(_VERSION_FOLDER.fullmatch, folders), *filter(_VERSION_FILE.fullmatch, [stem])]
        steps = [folder for folder in folders if folder not in ("", "onnx", *versions)]
        number = int(re.sub(r"\D", "", "".join(versions)) or 0)
        version = math.inf if stem == "best" or not versions else number
        return cls(name, (*steps, "" if stem in versions else stem), variant, tail, version)

    def preference(self) -> tuple[object, ...]:
        rank = _PREFERRED.index(self.variant) if self.variant in _PREFERRED else len(_PREFERRED)
        return -self.version, self.variant == "merged", rank, len(self.name), self.name


def _part_name(steps: list[str]) -> str:
    words = [word for step in steps for word in re.split(r"[\W_]+", step) if word not in ("", "model")]
    return re.sub(r"\W", lambda found: f"{ord(found[0]):x}", "_".join(words), flags=re.ASCII)[:60] or "model"
