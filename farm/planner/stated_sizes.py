"""The ranges that a model's configs state, as transformers and diffusers write them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from farm.config.formulas import Sizes
from farm.graph.info import GraphInfo
from farm.planner.shape_guesses import fixed

Config = Mapping[str, Any]

# Attention grows with the square of a length, and an engine takes the memory of its largest shape.
_MOST_TOKENS, _MOST_NEW_TOKENS, _MOST_CONTEXT = 2048, 512, 8192
_SMALL_BATCH = (1, 1, 4)
_POSITIONS = ("max_position_embeddings", "n_positions", "max_target_positions", "model_max_length")


def _size(value: object) -> int | None:
    """A tokenizer that has no limit states 1e30."""
    return value if type(value) is int and 0 < value < 1 << 24 else None


def _section(config: Config, key: str) -> Config:
    return found if isinstance(found := config.get(key), dict) else {}


def _sides(value: object) -> tuple[int, int] | None:
    """A height and a width, from any of the ways to write them."""
    if isinstance(value, dict):
        value = [value.get("height"), value.get("width")]
    sides = [_size(side) for side in (value[-2:] if isinstance(value, list) else [value, value])]
    return (sides[0], sides[1]) if len(sides) == 2 and sides[0] and sides[1] else None


@dataclass(frozen=True)
class PartConfigs:
    """What applies to one graph. `model` has its own section of config.json in front, and the tokenizer's."""

    model: Config
    preprocessor: Config

    @classmethod
    def of(cls, part: str, files: Mapping[str, Config]) -> "PartConfigs":
        config = files.get("config.json", {})
        sections = ("vision_config", "text_config", "decoder" if "decoder" in part else "encoder")
        model = {**files.get("tokenizer_config.json", {}), **config}
        for section in (*sections, "pretrained_cfg"):
            model |= _section(config, section)
        return cls(model, files.get("preprocessor_config.json", {}))

    @property
    def positions(self) -> int | None:
        """The most tokens that the model takes. RoBERTa's table of 514 has two rows that it skips."""
        limits = filter(None, (_size(self.model.get(key)) for key in _POSITIONS))
        return min((limit - 2 * (limit % 128 == 2 < limit) for limit in limits), default=None)

    def sides(self, latent: int | None, takes_latents: bool) -> tuple[list[Sizes], list[Sizes]]:
        """Heights and widths. `latent` is the side at which a diffusion pipeline denoises."""
        steps, model = self.preprocessor, self.model
        size = steps.get("size") if steps.get("do_resize", True) else None
        edges = _section({"size": size}, "size") or {"shortest_edge": size}
        short = _size(edges.get("shortest_edge"))
        long = _size(edges.get("longest_edge", steps.get("max_size")))
        exact = _sides(steps.get("crop_size")) if steps.get("do_center_crop") else None
        exact = exact or _sides(steps.get("pad_size") if isinstance(steps.get("pad_size"), dict) else None)
        if long and not exact:
            step = _size(steps.get("size_divisor")) or 1
            best, most = min(short or long, long), -(-long // step) * step
            # The long side's limit makes the short side of a wide picture shorter than shortest_edge.
            ranges = [(min(least, best), best, most) for least in (128, best)]
            return ranges, ranges
        if short and isinstance(size, dict) and not (exact or steps.get("crop_pct")):
            ranges = [(short, short, 2 * short), *fixed(short)]
            return ranges, ranges
        exact = exact or _sides(size) or _sides(short)
        stated = (_sides(model.get(key)) for key in ("image_size", "input_size", "sample_size"))
        height, width = exact or next(filter(None, stated), (None, None))
        if height and model.get("latent_channels") and isinstance(model.get("block_out_channels"), list):
            scale = 2 ** max(len(model["block_out_channels"]) - 1, 0)
            height = width = (latent or height // scale) * (1 if takes_latents else scale)
        return fixed(height), fixed(width)


def latent_side(configs: Iterable[PartConfigs]) -> int | None:
    """That of a pipeline's denoiser. Its VAE states only the size that it was trained at."""
    sides = (_size(each.model.get("sample_size")) for each in configs if "latent_channels" not in each.model)
    return next(filter(None, sides), None)


def stated_ranges(
    configs: PartConfigs, info: GraphInfo, kinds: Collection[str], latent: int | None
) -> dict[str, list[Sizes]]:
    """The ranges to try for each kind of dimension, of which the graph has `kinds`."""
    model, steps = configs.model, configs.preprocessor
    takes_latents = any("latent" in tensor.name for tensor in info.inputs)
    heights, widths = configs.sides(latent, takes_latents)
    channels = model.get("latent_channels" if takes_latents else "num_channels", model.get("in_channels"))
    ranges = {
        "side": heights,
        "width": widths if widths != heights else [],
        "channels": fixed(_size(channels)),
        "features": fixed(_size(steps.get("feature_size"))),
        "frames": fixed(_size(steps.get("nb_max_frames"))),
    }
    if rate := _size(steps.get("sampling_rate")):
        seconds = _size(steps.get("chunk_length")) or 30
        ranges["samples"] = [(rate // 4, rate * min(seconds, 5), rate * seconds)]
    if positions := configs.positions:
        ranges |= _lengths(positions, info, kinds)
    return {kind: sizes for kind, sizes in ranges.items() if sizes}


def _lengths(positions: int, info: GraphInfo, kinds: Collection[str]) -> dict[str, list[Sizes]]:
    def up_to(most: int, *starts: int) -> list[Sizes]:
        return [(min(least, most), min(128, most), most) for least in starts]

    if "past" not in kinds:
        return {"length": up_to(min(positions, _MOST_TOKENS), 1, 16, 128)}
    # The cache and the new tokens share the positions.
    context = min(positions, _MOST_CONTEXT)
    logits = next((tensor.shape for tensor in info.outputs if tensor.name == "logits"), None) or ()
    if "length" not in kinds or logits[1:-1] in ((1,), ("1",)):
        # This graph takes one token a step, after another has filled the cache.
        return {"length": fixed(1), "past": up_to(context - 1, 1)}
    new = max(min(context // 4, _MOST_NEW_TOKENS), 1)
    return {"length": [*up_to(new, 1), *fixed(1)], "past": up_to(context - new, 0, 1)}


def small_batch(
    configs: PartConfigs, info: GraphInfo, ranges: Mapping[str, list[Sizes]], kinds: Collection[str]
) -> Sizes | None:
    """The batch for a graph of which one row is already large, so that 32 would fill a GPU."""
    most = {kind: ranges[kind][0][2] for kind in ranges.keys() & kinds}
    vocabulary = _size(configs.model.get("vocab_size"))
    is_large = (
        max(most.get("side", 0) + 1, most.get("length", 0)) > 512
        or most.keys() & {"samples", "past"}
        or any(vocabulary and (tensor.shape or ())[2:] == (vocabulary,) for tensor in info.outputs)
    )
    return _SMALL_BATCH if is_large else None
