"""GPU models and their compute capabilities (CC), under the names that people and drivers use."""

import re
from functools import cache

from farm.errors import BadInput

_MODELS_BY_CC = {
    "7.0": ["V100"],
    "7.2": ["Jetson Xavier", "Jetson AGX Xavier", "Jetson Xavier NX"],
    "7.5": ["T4", "RTX 2060", "RTX 2070", "RTX 2080"],
    "8.0": ["A100", "A30"],
    "8.6": ["A10", "A10G", "A40", "RTX A4000", "RTX A5000", "RTX A6000"]
    + [f"RTX 30{n}0" for n in (5, 6, 7, 8, 9)],
    "8.7": ["Jetson Orin", "Jetson AGX Orin", "Jetson Orin NX", "Jetson Orin Nano"],
    "8.9": ["L4", "L40", "L40S", "RTX 6000 Ada"] + [f"RTX 40{n}0" for n in (5, 6, 7, 8, 9)],
    "9.0": ["H100", "H100 PCIe", "H100 NVL", "H200", "H200 NVL", "GH200"],
    "10.0": ["B200", "GB200"],
    "10.3": ["B300", "GB300"],
    "11.0": ["Jetson Thor", "Jetson AGX Thor"],
    "12.0": ["RTX PRO 6000"] + [f"RTX 50{n}0" for n in (5, 6, 7, 8, 9)],
    "12.1": ["GB10"],
}
MODELS = {model: cc for cc, models in _MODELS_BY_CC.items() for model in models}
KNOWN_CCS = tuple(_MODELS_BY_CC)
JETSON_CCS = ("7.2", "8.7", "11.0")
RTX_CCS = ("7.5", "8.0", "8.6", "8.9", "12.0", "12.1")
# The first classic TensorRT that knows a GPU, if that is later than 8.5, and the first that does not.
KNOWN_SINCE = {"10.0": "10.8", "12.0": "10.8", "10.3": "10.13", "11.0": "10.13", "12.1": "10.13.2"}
DROPPED_IN = {"7.0": "10.5"}

# CUDA calls every Jetson of a generation by the chip's name.
_ANY_JETSON = ("Jetson Xavier", "Jetson Orin", "Jetson Thor")
_BESIDE_ARM = ("GH200", "GB200", "GB300", "GB10")
_VENDOR_WORDS = {"NVIDIA", "GEFORCE", "TESLA", "JETSON", "GPU"}
# Suffixes that mean another chip. Memory sizes and the like do not.
_EDITIONS = {"TI": "Ti", "SUPER": "Super", "LAPTOP": "Laptop"}
# Words that a driver adds to a name, and people leave out.
_OPTIONAL_WORDS = re.compile(r"GRID|QUADRO|GENERATION|BLACKWELL|EDITION|\d+GB|SXM\d?|HBM\dE?")
_MIG = re.compile(r"\bMIG\b(?:\W*((?:\d+C\W)?\d+G\W\d+GB))?.*")
_VGPU = re.compile(r"(?:[-\s](\d))?[-\s](\d{1,3}[ABCQ](?:ME)?)$")
# A vGPU goes by its board: A100D is the A100 with 80 GB, H100XM the H100 SXM, H100L the H100 NVL.
_BOARD = re.compile(r"(?<=\b[AHV]\d00)(DX?|XM?|L|\WNVL)\b")
# Only Hopper's PCIe cards have fewer multiprocessors than their SXM twins.
_SAME_ON_PCIE = re.compile(r"(\b[APV]\d00S?\b.*)\bPCIE\b")


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(RTX|PRO|(?<=\d{4}))(?=\d{4}|TI|SUPER)", r"\1 ", name.upper())
    return [word for word in re.findall(r"[A-Z0-9]+", spaced) if word not in _VENDOR_WORDS]


def _known_model(name: str) -> str | None:
    words = _words(name)
    if words and re.fullmatch(r"[2-5]0[5-9]0", words[0]):
        words.insert(0, "RTX")
    fitting = [model for model in MODELS if words[: len(_words(model))] == _words(model)]
    return max(fitting, key=lambda model: len(_words(model)), default=None)


def _card_and_slice(name: str) -> tuple[str, str]:
    """A name split into the card and the profile of a MIG slice or vGPU, like `MIG 1g.5gb` or `16Q`."""
    name = name.upper().strip()
    if mig := _MIG.search(name):
        return name[: mig.start()], f"MIG {'.'.join(_words(mig[1])).lower()}" if mig[1] else "MIG"
    if vgpu := _VGPU.search(name):
        return name[: vgpu.start()], "-".join(filter(None, vgpu.groups()))
    return name, ""


@cache
def gpu_model(name: str) -> str:
    """A model's short name: `l4` and `NVIDIA L4` give `L4`, `NVIDIA A100-SXM4-40GB` gives `A100`.

    It is part of build keys, so a name outside the table keeps its words. Compare with `same_gpu`.
    """
    card, part = _card_and_slice(name)
    model = _known_model(card)
    if model is None:
        return " ".join(_words(name))
    editions = [_EDITIONS[word] for word in _words(card) if word in _EDITIONS and model.startswith("RTX")]
    return " ".join([model, *editions, part]).strip()


@cache
def gpu_identity(name: str) -> str:
    """What all spellings of one model share: `GRID T4-16Q` and `t4-16q` give `T4 16Q`."""
    card, part = _card_and_slice(name)
    if part and not part.startswith("MIG"):
        card = _BOARD.sub("", card)
    card = _SAME_ON_PCIE.sub(r"\1", card)
    words = _words(re.sub(r"(?<=\d)(?=ADA)|(?<=RTX)(?=A\d)", " ", card))
    return (
        f"{gpu_model(' '.join(word for word in words if not _OPTIONAL_WORDS.fullmatch(word)))} {part}".strip()
    )


def cc_of(name: str) -> str | None:
    """A model's compute capability, if it or the card that it is a slice of is in the table."""
    return MODELS.get(_known_model(gpu_identity(name)) or "")


def default_arch(gpu: str | None, cc: str | None) -> str:
    """The CPU architecture to assume: Jetsons and the superchips come with an Arm CPU."""
    on_arm = (cc or cc_of(gpu or "")) in (*JETSON_CCS, "12.1") or _known_model(gpu or "") in _BESIDE_ARM
    return "aarch64" if on_arm else "x86_64"


def same_gpu(first: str, second: str) -> bool:
    """Whether two names mean one model. A slice is neither its card nor a slice of another size."""
    models = {gpu_identity(first), gpu_identity(second)}
    return len(models) == 1 or (bool(models.intersection(_ANY_JETSON)) and cc_of(first) == cc_of(second))


def clean_cc(value: object) -> str:
    """`8.9` from 8.9, "8.9", 89, `sm_89` or `compute_89`."""
    text = re.sub(r"^(sm|compute|cc)[\s_-]*", "", str(value).strip().lower())
    if match := re.fullmatch(r"(\d{1,2})[.,](\d)0*", text) or re.fullmatch(r"([5-9]|1\d)(\d)[af]?", text):
        return f"{int(match[1])}.{match[2]}"
    if re.fullmatch(r"[5-9]|1\d", text):
        return f"{text}.0"
    raise BadInput(f'"{value}" is not a compute capability. Write it like 8.9 or sm_89.')
