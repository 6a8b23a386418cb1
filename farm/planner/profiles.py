"""From the ranges in a job file to a range for every input of the graph."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from farm.config.fields import Span
from farm.config.formulas import Sizes
from farm.config.models import ModelConfig, ProfileConfig, ShapeOptions
from farm.config.shapes import asked_profiles
from farm.errors import BadInput
from farm.graph.info import Dimension, GraphInfo, GraphTensor, names_batch
from farm.planner.dependent_dims import DependentDims, dimension_names, ranges_in
from farm.records import Profile, Range
from farm.util.text import nearest, one_line

# Names that exporters give to any dimension of unknown size.
_PLACEHOLDER = re.compile(r"\W*|-?\d+|none|null|unk|unknown|dyn|dynamic|any|_+", re.IGNORECASE)
_SHORT_FOR_BATCH = ("n", "b", "bs", "bsz")


@dataclass(frozen=True)
class ResolvedProfiles:
    """A model's optimisation profiles, and what they mean for its graph.

    `valued` are the shape tensors, whose ranges hold values, and `fixed` the inputs of fixed shape.
    `unname_dims` are names to remove, since TensorRT would require their axes to be equal. `open_batch`
    are the inputs whose fixed axis 0 the job file opens. `fix_dims` are the axes that are named by a number
    and get no other range. `warning` is for an option that had no effect.
    """

    profiles: tuple[Profile, ...]
    valued: tuple[str, ...]
    fixed: tuple[str, ...]
    unname_dims: tuple[str, ...]
    open_batch: tuple[str, ...] = ()
    fix_dims: tuple[tuple[str, int, int], ...] = ()
    warning: str | None = field(default=None, compare=False)


def is_named(dimension: Dimension) -> bool:
    return isinstance(dimension, str) and not _PLACEHOLDER.fullmatch(dimension)


def under_options(sizes: Sizes, options: ShapeOptions, *, batch: bool) -> Sizes:
    """The range of one dimension as the command line changes it."""
    least, best, most = sizes
    if not batch:
        return (best, best, best) if options.static_shape else sizes
    best, static = options.batch_size or best, options.static_batch
    if static or (static is None and least == most):
        return best, best, best
    return min(least, best if static is None else 1), best, max(most, best)


def shape_text(tensor: GraphTensor) -> str:
    if tensor.shape is None:
        return "(rank unknown)"
    return f"[{', '.join('?' if size is None else one_line(size) for size in tensor.shape)}]"


def describe(tensor: GraphTensor) -> str:
    return f'"{tensor.name}" {shape_text(tensor)}'


def as_key(name: str) -> str:
    """A name as a YAML key."""
    plain = re.fullmatch(r"[A-Za-z_][\w.-]*", name) and name.lower() != "null"
    return name if plain else json.dumps(name, ensure_ascii=False)


def example_shapes(tensor: GraphTensor, dims: Mapping[str, Sequence[int]]) -> str:
    axes = [
        [size] * 3 if isinstance(size, int) else dims.get(str(size), (64, 64, 64) if axis else (1, 8, 32))
        for axis, size in enumerate(tensor.shape or (None,))
    ]
    least, best, most = ([sizes[index] for sizes in axes] for index in range(3))
    return f"{as_key(tensor.name)}: {{min: {least}, opt: {best}, max: {most}}}"


def example_values(tensor: GraphTensor) -> str:
    count = _value_count(tensor) or 1
    return f"{as_key(tensor.name)}: {{min: {[1] * count}, opt: {[64] * count}, max: {[256] * count}}}"


def _value_count(tensor: GraphTensor) -> int | None:
    count = tensor.shape[0] if tensor.shape else 1
    return count if isinstance(count, int) else None


def resolve_profiles(
    model: ModelConfig, inputs: Sequence[GraphTensor], options: ShapeOptions
) -> ResolvedProfiles:
    asked = asked_profiles(model, options)
    inputs = [_with_asked_numbers(tensor, asked, options) for tensor in inputs]
    numbered = tuple((t.name, axis, int(str((t.shape or ())[axis]))) for t in inputs for axis in t.numbered)
    valued = tuple(t.name for t in inputs if t.shape_tensor or any(t.name in each.values for each in asked))
    opened = tuple(t.name for t in inputs if t.name not in valued and _opens_batch(t, asked))
    inputs = [replace(t, shape=(None, *(t.shape or ())[1:])) if t.name in opened else t for t in inputs]
    resolvers = [_Resolver(model, inputs, valued, each, options) for each in asked]
    profiles = tuple(resolver.profile() for resolver in resolvers)
    names = Counter(size for tensor in inputs for size in tensor.shape or () if isinstance(size, str))
    loose = {name for name, count in names.items() if count > 1 and not is_named(name)}
    fixed = tuple(
        tensor.name
        for tensor in inputs
        if tensor.name not in valued
        and tensor.shape is not None
        and all(isinstance(size, int) for size in tensor.shape)
    )
    if len(profiles) > 1 and len(fixed) == len(inputs):
        raise BadInput(f"{model.subject} has several profiles, but its graph fixes every shape. Remove them.")
    unnamed = tuple(sorted(loose.union(*(each.loose for each in resolvers))))
    warning = None
    if options.static_batch is False and inputs and not any(each.has_batch() for each in resolvers):
        warning = (
            f"{model.subject}: --dynamic-batch has no effect, because its graph fixes the batch: "
            f"{', '.join(map(describe, inputs))}.\n{_open_advice(model, inputs)}"
        )
    return ResolvedProfiles(profiles, valued, fixed, unnamed, opened, numbered, warning)


def has_batch_axis(info: GraphInfo, shapes: ResolvedProfiles) -> bool:
    """Whether a server may join requests along axis 0 of the inputs, and split the outputs along it.

    That axis must have one name everywhere, which is a batch's and is used for no other axis. Tokens,
    frames or points may lead every tensor too, and joining those would mix the requests.
    """
    dimensions = [tensor.shape or (None,) for tensor in (*info.inputs, *info.outputs)]
    batch = dimensions[0][0]
    named = (names_batch(batch) or str(batch).lower() in _SHORT_FOR_BATCH) and batch not in shapes.unname_dims
    return named and all(first == batch and batch not in rest for first, *rest in dimensions)


def _with_asked_numbers(
    tensor: GraphTensor, asked: Sequence[ProfileConfig], options: ShapeOptions
) -> GraphTensor:
    """A dimension whose name is a number has that size, unless the job or an option gives it a range."""
    if not tensor.numbered or tensor.shape is None:
        return tensor
    names = set(options.dims).union(*(each.dims for each in asked))
    is_shaped = any(tensor.name in each.shapes for each in asked)
    ranged = {axis for axis in tensor.numbered if is_shaped or str(tensor.shape[axis]) in names}
    ranged |= {0}.intersection(tensor.numbered if options.batch_size else ())
    shape = tuple(str(size) if axis in ranged else size for axis, size in enumerate(tensor.shape))
    return replace(tensor, shape=shape, numbered=tuple(a for a in tensor.numbered if a not in ranged))


def _opens_batch(tensor: GraphTensor, asked: Sequence[ProfileConfig]) -> bool:
    if not tensor.shape or not isinstance(fixed := tensor.shape[0], int):
        return False
    shapes = (shape for each in asked for shape in each.shapes.get(tensor.name, ()))
    return any(len(shape) == len(tensor.shape) and shape[0] != fixed for shape in shapes)


def _open_advice(model: ModelConfig, inputs: Sequence[GraphTensor]) -> str:
    opened = [replace(t, shape=(None, *t.shape[1:])) for t in inputs if t.shape and not t.shape_tensor]
    if not opened:
        return ""
    example = ", ".join(example_shapes(tensor, {}) for tensor in opened[:3])
    return f"To open axis 0, add{'' if model.place else ' in a job file'}:  shapes: {{{example}}}"


class _Resolver:
    def __init__(
        self,
        model: ModelConfig,
        inputs: Sequence[GraphTensor],
        valued: Sequence[str],
        asked: ProfileConfig,
        options: ShapeOptions,
    ) -> None:
        self.model, self.inputs, self.asked, self.options = model, inputs, asked, options
        self.data = [tensor for tensor in inputs if tensor.name not in valued]
        self.names = dimension_names(inputs, asked.dims | dict(options.dims))
        self.overrides = {name: sizes for name, sizes in options.dims.items() if name in self.names}
        self.dims = ranges_in(asked.dims | self.overrides)
        self.dependent = DependentDims(inputs, asked.dims | self.overrides)
        self.loose: set[str] = set()
        self.batch: set[Dimension] = {name for name in self.names if names_batch(name)}
        if not self.batch:
            leading = [t.shape[0] for t in self.data if t.shape and not isinstance(t.shape[0], int)]
            for first in leading[:1]:
                self.batch = {first, *self.dependent.operands(str(first))[:1]}
        self.batch |= self._other_names_of_batch()

    def _other_names_of_batch(self) -> set[Dimension]:
        """Exporters number their names, one for each input. Those that lead with the batch's range are it."""
        stated = ranges_in(self.asked.dims)
        shapes = [tensor.shape for tensor in self.data if tensor.shape]
        for tensor in (t for t in self.data if t.shape and t.name in self.asked.shapes):
            first_axis = next(zip(*self.asked.shapes[tensor.name], strict=False), None)
            stated |= {str((tensor.shape or ())[0]): first_axis} if first_axis else {}
        ranges = {stated.get(str(name)) for name in self.batch}
        names = {shape[0] for shape in shapes} - {size for shape in shapes for size in shape[1:]}
        numbered = (name for name in names if is_named(name) and re.fullmatch(r"[\w.:/]+\d", str(name)))
        return {name for name in numbered if stated.get(str(name)) in ranges and name not in self.overrides}

    def _refuse(self, cause: str, advice: str = "") -> BadInput:
        listing = f"Its inputs: {', '.join(map(describe, self.inputs))}."
        return BadInput("\n".join(filter(None, (f"{self.model.subject} {cause}", advice, listing))))

    def profile(self) -> Profile:
        self._require_known_names()
        data = self.data
        given = {t.name: self._given(t) for t in data if t.name in self.asked.shapes}
        self._learn_names([tensor for tensor in data if tensor.name in given], given)
        derived = self._derived()
        axes = {}
        for tensor in data:
            own = self._with_options(tensor, given.get(tensor.name) or self._by_names(tensor, derived))
            shape = tensor.shape if tensor.shape is not None else (None,) * len(own)
            axes[tensor.name] = [
                derived.get(str(size), sizes) for size, sizes in zip(shape, own, strict=True)
            ]
        self._require_batch(data, axes)
        return {
            tensor.name: self._range(
                tensor, axes[tensor.name] if tensor.name in axes else self._values(tensor)
            )
            for tensor in self.inputs
        }

    def has_batch(self) -> bool:
        return bool(self.batch) or any(tensor.shape is None for tensor in self.data)

    def _derived(self) -> dict[str, Sizes]:
        """The ranges of dependent dimensions under the options. A stated range must fit its formula."""
        stated = ranges_in(self.asked.dims)
        for tensor in (tensor for tensor in self.data if tensor.name in self.asked.shapes):
            axes = zip(*self.asked.shapes[tensor.name], strict=True)
            stated.update((str(size), sizes) for size, sizes in zip(tensor.shape or (), axes, strict=False))
        ranges = dict(self.dims)
        if batch := self.options.batch_size:
            ranges = {str(name): (batch, batch, batch) for name in self.batch} | ranges
        if self.model.compute is None:
            ranges = {
                n: under_options(sizes, self.options, batch=n in self.batch) for n, sizes in ranges.items()
            }
        try:
            self.dependent.detach(self.loose)
            self.dependent.reconcile({n: sizes for n, sizes in stated.items() if n not in self.loose})
            self.dependent.detach(self.dependent.ranged_alone(self.dims))
            derived = self.dependent.derive(ranges)
            self.dependent.require_agreement(ranges_in(self.overrides), ranges)
        except BadInput as error:
            raise self._refuse(str(error)) from None
        return derived

    def _require_known_names(self) -> None:
        inputs = {tensor.name for tensor in self.inputs}
        for kind, asked, known in (
            ("dimension", self.asked.dims, self.names),
            ("input", self.asked.shapes | self.asked.values, inputs),
        ):
            for name in sorted(asked.keys() - known):
                near = nearest(name, known)
                advice = f'Did you mean "{near}"?' if near else ""
                raise self._refuse(f'has a range for "{name}", but the graph has no such {kind}.', advice)

    def _given(self, tensor: GraphTensor) -> list[Sizes]:
        span = self.asked.shapes[tensor.name]
        shape = tensor.shape if tensor.shape is not None else (None,) * len(span[0])
        axes = self._axes(tensor, span, len(shape))
        for axis, (size, sizes) in enumerate(zip(shape, axes, strict=True)):
            if isinstance(size, int) and set(sizes) != {size}:
                raise self._refuse(
                    f"gives axis {axis} of input {describe(tensor)} the sizes {list(sizes)}, "
                    f"but the graph fixes it at {size}."
                )
        overrides = ranges_in(self.overrides)
        return [overrides.get(str(size), sizes) for size, sizes in zip(shape, axes, strict=True)]

    def _axes(self, tensor: GraphTensor, span: Span, count: int) -> list[Sizes]:
        for sizes in span:
            if len(sizes) != count:
                raise self._refuse(f"gives {list(sizes)} for input {describe(tensor)}, which takes {count}.")
        return list(zip(*span, strict=True))

    def _learn_names(self, tensors: list[GraphTensor], given: dict[str, list[Sizes]]) -> None:
        """A shape also gives the range of its named dimensions to the other inputs."""
        seen: dict[str, dict[str, set[Sizes]]] = {}
        for tensor in tensors:
            for size, sizes in zip(tensor.shape or (), given[tensor.name], strict=False):
                if is_named(size):
                    seen.setdefault(str(size), {}).setdefault(tensor.name, set()).add(sizes)
        for name, by_input in seen.items():
            ranges = set().union(*by_input.values())
            if len(ranges) > 1:
                self.loose.add(name)
            elif self.dims.setdefault(name, sizes := ranges.pop()) != sizes:
                raise self._refuse(
                    f'gives dimension "{name}" the ranges '
                    f"{' and '.join(str(list(r)) for r in sorted([sizes, self.dims[name]]))}.",
                    "Give it one range. If the name stands for two sizes, give each input its own shapes.",
                )

    def _is_batch(self, axis: int, size: Dimension) -> bool:
        return not isinstance(size, int) and (size in self.batch if is_named(size) else axis == 0)

    def _by_names(self, tensor: GraphTensor, derived: Mapping[str, Sizes]) -> list[Sizes]:
        if tensor.shape is None:
            raise self._refuse(
                f"has no shape for input {describe(tensor)}.",
                _add("shapes", example_shapes(tensor, self.dims)),
            )
        axes = []
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, int):
                axes.append((size, size, size))
            elif size in derived:
                axes.append(derived[str(size)])
            elif size in self.dims:
                axes.append(self.dims[str(size)])
            elif (batch := self.options.batch_size) and self._is_batch(axis, size):
                axes.append((batch, batch, batch))
            elif is_named(size):
                size = self.dependent.first_missing(str(size), self.dims)
                example = _add("dims", f"{as_key(size)}: [1, 8, 16]")
                raise self._refuse(
                    f'has no range for dimension "{size}" of input {describe(tensor)}.',
                    example if self.model.place else f"Add:  --dim {size}=1,8,16",
                )
            else:
                example = _add("shapes", example_shapes(tensor, self.dims))
                raise self._refuse(
                    f"has no range for the unnamed axis {axis} of input {describe(tensor)}.",
                    example if self.model.place else f"Write a job file:  farm init {self.model.onnx}",
                )
        return axes

    def _with_options(self, tensor: GraphTensor, axes: list[Sizes]) -> list[Sizes]:
        """The ranges under the command line's options. A `compute` function has applied those itself."""
        if self.model.compute is not None:
            return axes
        shape = tensor.shape if tensor.shape is not None else (None,) * len(axes)
        self._range(tensor, axes)
        return [
            under_options(sizes, self.options, batch=self._is_batch(axis, size))
            for axis, (size, sizes) in enumerate(zip(shape, axes, strict=True))
        ]

    def _require_batch(self, data: list[GraphTensor], axes: dict[str, list[Sizes]]) -> None:
        batch = self.options.batch_size
        follows = self.batch.intersection(
            n for name in self.batch for n in self.dependent.operands(str(name))
        )
        if (
            batch
            and not follows
            and not any(sizes[1] == batch for t in data for sizes in self._batch_axes(t, axes[t.name]))
        ):
            raise self._refuse(
                f"cannot take --batch-size {batch}: its graph has no dynamic batch dimension.",
                _open_advice(self.model, self.inputs),
            )

    def _batch_axes(self, tensor: GraphTensor, axes: list[Sizes]) -> list[Sizes]:
        named = zip(tensor.shape or (), axes, strict=False)
        return axes[:1] + [sizes for size, sizes in named if is_named(size) and size in self.batch]

    def _values(self, tensor: GraphTensor) -> list[Sizes]:
        if tensor.name not in self.asked.values:
            raise self._refuse(
                f"has no values for input {describe(tensor)}, which TensorRT reads as a shape.",
                _add("values", example_values(tensor))
                if self.model.place
                else f"Write a job file:  farm init {self.model.onnx}",
            )
        if tensor.dtype not in ("int32", "int64", "bool") and not tensor.shape_tensor:
            raise self._refuse(f'has values for "{tensor.name}", which is no shape tensor. Use shapes.')
        span = self.asked.values[tensor.name]
        return self._axes(tensor, span, _value_count(tensor) or len(span[0]))

    def _range(self, tensor: GraphTensor, axes: list[Sizes]) -> Range:
        least, best, most = (tuple(sizes[index] for sizes in axes) for index in range(3))
        if any(not sizes[0] <= sizes[1] <= sizes[2] for sizes in axes):
            raise self._refuse(
                f'gives input "{tensor.name}" min {list(least)}, opt {list(best)} and max {list(most)}.',
                "Each size must keep min <= opt <= max.",
            )
        return Range(min=least, opt=best, max=most)


def _add(key: str, example: str) -> str:
    return f"Add:  {key}: {{{example}}}"
