"""Holds each use of the stand-in TensorRT against NVIDIA's real bindings, the module `STANDIN_BINDINGS`.

Callers get the real enums and subclass the real callback classes. An attribute exists only if the real class
has it, and a call goes through only if its arguments fit one of the signatures that pybind11 recorded.
"""

import enum
import importlib
import os
import re
import types

import tensorrt_rtx

real = importlib.import_module(os.environ["STANDIN_BINDINGS"])
# (class, attribute, number of arguments or None) of all that was used.
used = set()
_PLAIN = {
    "int": int,
    "SupportsInt": int,
    "str": str,
    "bool": bool,
    "tuple": tuple,
    "Dims": list | tuple | real.Dims,
    "buffer": object,
    "Buffer": object,
    **dict.fromkeys(("list", "List", "Sequence"), list | tuple),
}
_enums = {}


def _name(annotation):
    return re.split(r"\.|::", re.match(r"[\w.:]+", annotation)[0])[-1]


def signatures(function):
    """For each overload: its parameters after `self` as (name, type, has a default), and its result."""
    found = re.findall(
        r"^(?:\d+\. )?\w*\((?:self|arg0): [^,)]*(.*)\) -> (.*)$", function.__doc__, re.MULTILINE
    )
    parameter = r", (\w+): ([\w.:]+)(?:(?!, \w+: | = ).)*( = )?"
    return [(re.findall(parameter, parameters), result) for parameters, result in found]


def _fits(value, annotation):
    kind = _PLAIN.get(_name(annotation)) or getattr(real, _name(annotation))
    return value._class is kind if isinstance(value, Checked) else isinstance(value, kind)


def _call(function, work, *arguments, **named):
    for parameters, result in signatures(function):
        given = dict(zip((name for name, _, _ in parameters), arguments, strict=False)) | named
        fitting = [_fits(given[n], kind) if n in given else default for n, kind, default in parameters]
        if all(fitting) and sum(name in given for name, _, _ in parameters) == len(arguments) + len(named):
            return _outward(
                work(*map(_inward, arguments), **{n: _inward(v) for n, v in named.items()}), result
            )
    raise TypeError(f"{arguments} {named} fit no signature of {function.__doc__}")


def _is_enum(value):
    return isinstance(value, enum.Enum) or hasattr(type(value), "__members__")


def _inward(value):
    """A caller's value, for the stand-in."""
    if isinstance(value, Checked):
        return value._target
    if _is_enum(value):
        # Polygraphy asks about every member, also those that the stand-in lacks.
        kind = _enums.get(type(value).__name__) or getattr(tensorrt_rtx, type(value).__name__)
        return kind.__members__.get(value.name, next(iter(kind.__members__.values())))
    if isinstance(value, real.ILogger | real.IErrorRecorder | real.IOutputAllocator):
        return _callback(value)
    return list(value) if isinstance(value, real.Dims) else value


def _outward(value, annotation=None):
    """The stand-in's value, for a caller."""
    if _is_enum(value):
        if not hasattr(real, type(value).__name__):
            raise TypeError(f"Unable to convert function return value to a Python type: {annotation}")
        return getattr(getattr(real, type(value).__name__), value.name)
    if isinstance(value, tensorrt_rtx.Dims):
        return real.Dims(list(value))
    if isinstance(value, list):
        return [_outward(item) for item in value]
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, bytes):
        return value
    return Checked(value, getattr(real, _name(annotation)))


class _Logger(tensorrt_rtx.ILogger):
    def log(self, level, text):
        self.theirs.log(getattr(real.ILogger, level.name), text)


_callbacks = {}


def _callback(theirs):
    """Where the real base class has the method, the call takes the way from there through C++."""
    if id(theirs) not in _callbacks:
        if isinstance(theirs, real.ILogger):
            ours = _Logger()
        else:
            base, ours = type(theirs).__base__, types.SimpleNamespace()
            for name in ("report_error", "notify_shape", "reallocate_output"):
                method = getattr(base if name == "report_error" else type(theirs), name, None)
                setattr(ours, name, lambda *given, method=method: method(theirs, *map(_outward, given)))
        ours.theirs, _callbacks[id(theirs)] = theirs, ours
    return _callbacks[id(theirs)]


class Checked:
    """An object of the stand-in, as an instance of a real class."""

    def __init__(self, target, real_class):
        vars(self).update(_target=target, _class=real_class)

    def __getattr__(self, name):
        member, owner = getattr(self._class, name), self._class.__name__
        if isinstance(member, property):
            used.add((owner, name, None))
            return _call(member.fget, lambda: getattr(self._target, name))

        def method(*arguments, **named):
            used.add((owner, name, len(arguments) + len(named)))
            return _call(member, getattr(self._target, name), *arguments, **named)

        return method

    def __setattr__(self, name, value):
        used.add((self._class.__name__, name, None))
        _call(getattr(self._class, name).fset, lambda inner: setattr(self._target, name, inner), value)

    def __iter__(self):
        return (Checked(layer, real.ILayer) for layer in self._target)

    def __bool__(self):
        return bool(self._target)


class CheckedModule(types.ModuleType):
    def __init__(self, standin):
        super().__init__(standin.__name__)
        self.__spec__, self.__file__, self._standin = standin.__spec__, standin.__file__, standin
        _enums.update({name: kind for name, kind in vars(standin).items() if isinstance(kind, enum.EnumMeta)})

    def __getattr__(self, name):
        found = getattr(real, name)
        if name in ("Builder", "OnnxParser", "Runtime"):

            def make(*arguments):
                made = []
                _call(
                    found.__init__,
                    lambda *inner: made.append(getattr(self._standin, name)(*inner)),
                    *arguments,
                )
                return Checked(made[0], found)

            return make
        if name == "get_plugin_registry":
            return lambda: Checked(self._standin.get_plugin_registry(), real.IPluginRegistry)
        return found
