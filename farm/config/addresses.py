"""Where a graph or another file is, from the way that a job file or the command line wrote it."""

import os
import re
from pathlib import Path, PurePosixPath

from farm.errors import BadInput
from farm.util.text import require_two_slashes

# How an address on the hub begins. A revision such as refs/pr/1 has slashes of its own.
_REVISION = r"(?P<revision>refs/(?:pr|convert|heads|tags)/[^/?#]+|[^/?#]+)"
HUB_REPOSITORY = re.compile(rf"^hf://(?P<repo>[^/]+/[^/@]+)(?:@{_REVISION})?")
_HUB_PAGE = re.compile(
    rf"https://huggingface\.co/(?P<repo>[\w.-]+/[\w.-]+)"
    rf"(?:/(?P<kind>blob|resolve|tree)/{_REVISION}(?P<path>(?:/[^/?#]+)*))?/?(?:[?#].*)?"
)
# Folders that hold a model's export or one of its versions, as in det/onnx/ and in Triton's det/1/.
_SAME_MODEL = re.compile(r"onnx|model|(v|version|run|checkpoint)?[-_]?\d[\d._-]*", re.IGNORECASE)


def local_path(text: str, folder: Path) -> str:
    """An absolute path. Links are not followed: a graph's external data lie beside the link."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        raise BadInput(f"the path {text!a} cannot be opened in this locale. Set:  LC_ALL=C.UTF-8") from None
    path = folder / os.path.expanduser(text.strip())
    if "\\" in text and not path.exists():
        path = folder / os.path.expanduser(text.strip().replace("\\", "/"))
    tidy = os.path.abspath(path)
    # Dropping "link/.." would name another file.
    return tidy if os.path.realpath(tidy) == os.path.realpath(path) else str(path.absolute())


def graph_address(text: str, folder: Path) -> str:
    return file_address(text, folder, "a graph")


def file_address(text: str, folder: Path, what: str = "a file") -> str:
    text = text.strip()
    require_two_slashes(text)
    if page := _HUB_PAGE.fullmatch(text):
        revision = f"@{page['revision']}" if page["revision"] else ""
        return f"hf://{page['repo']}{revision}{page['path'] or ''}" + "/" * (page["kind"] in ("tree", None))
    if text.startswith(("hf://", "s3://")):
        return text
    if "://" in text or not text:
        raise BadInput(
            f'"{text}" is no address of {what}. Give a path, hf://org/repo/path or s3://bucket/key.'
        )
    return local_path(text, folder)


def looks_like_graph(text: str) -> bool:
    """No model's name has a slash, so "./net" is a file, and "net" never is."""
    return "://" in text or text.lower().endswith(".onnx") or bool(os.path.dirname(text))


def model_path(address: str) -> tuple[str, ...]:
    """The folders and the file of an address, without what differs between versions of one model."""
    *folders, file = HUB_REPOSITORY.sub(r"hf://\g<repo>", address).replace("\\", "/").split("/")
    # On the hub and on S3, the first parts name the repository or the bucket.
    fixed = 4 if address.startswith("hf://") else 3 if address.startswith("s3://") else 0
    return (*folders[:fixed], *(each for each in folders[fixed:] if not _SAME_MODEL.fullmatch(each)), file)


def name_for(address: str) -> str:
    """The name of a graph that no job file names: that of its file or, for a model.onnx, of its folder.

    On the hub the folder is the repository, and one inside it is added, as in "sdxl-unet".
    """
    *folders, file = model_path(address)
    name = PurePosixPath(file).stem
    if name.lower() == "model":
        name = "-".join(folders[3:] if address.startswith("hf://") else folders[-1:])
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", name)[:100].strip(".-")
    return "model" if name in ("", "all") else name


def on_disk(address: str, folder: Path) -> str:
    """Where `--onnx-dir` has a remote file: under its repository's name, or directly in the folder."""
    if not address.startswith(("hf://", "s3://")):
        return address
    parts = address[5:].split("/")
    skip = 2 if address.startswith("hf://") else 1
    origin = [part.partition("@")[0] for part in parts[:skip]]
    places = [folder.joinpath(*origin[start:], *parts[skip:]) for start in range(skip + 1)]
    for place in places:
        if place.exists() or any(folder.glob(str(place.relative_to(folder)))):
            return os.path.abspath(place)
    raise BadInput(f"--onnx-dir has no copy of {address}. Expected it at {places[-1]} or {places[-2]}.")
