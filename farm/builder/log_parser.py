"""TensorRT's own cause of a failure, in a line or two out of a long log."""

import re

NO_OPERATOR = "TensorRT has no such operator, and no plugin for it."
QUANTISE_SYMMETRICALLY = (
    "Quantise the float model symmetrically: with NVIDIA's Model Optimizer, or with ONNX Runtime's "
    "quantize_static, QuantFormat.QDQ, QuantType.QInt8 and "
    'extra_options={"ActivationSymmetric": True, "WeightSymmetric": True}.'
)
_LONGEST = 400
_NOISE = (
    r"^\[[E!]\] ",
    r"^(\w+::\w+:|\[\w+\.cpp::\w+::\d+\]) Error Code \d+: ",
    r"\[\w+\.(cpp|h):\d+: \w+\] ",
    r"MyelinCheckException: \w+\.cpp:\d+: CHECK\(.*?\) failed\. (?=\w)",
    r"^\w+\.cpp:\d+: ",
    r"\.? ?\(?\bIn \w+ at \S+:\d+\)?",
)
_NODE = re.compile(r"In node (-?\d+) with name: (.*?) and operator: (\S*) \((\w+)\): \w+: (.*)")
_INPUT = re.compile(r"ERROR: (.*):\d+ In function importInput")
_NO_PLUGIN = re.compile(r"Plugin not found|getPluginCreatorVersion")
_NO_KERNEL = re.compile(r"failed\. (.*) has no runners that implement it")
_NO_VC_PLUGINS = re.compile(r"Unable to open library: \S*(libnvinfer_vc_plugin\.so\.(\d+))")
_INCONSISTENT = re.compile(r"k(MIN|MAX) values (?:for profile \d+ )?are not self-consistent\.? *(.*)")
_VIOLATED = re.compile(r"k(MIN|OPT|MAX) values for profile \d+ violate shape constraints: (.*)")
# Where the parser was, and the look for a driver that a build with no GPU does not need.
_NO_CAUSE = re.compile(r"---|ModelImporter\.cpp:\d+: (While parsing|ERROR: )|cudaError 35")
_TRANSIENT = (
    "No space left on device",
    "Disk quota exceeded",
    "out of memory",
    "OutOfMemory",
    "OUT_OF_MEMORY",
)


def cause_in(log: str) -> str:
    lines = [line for line in log.splitlines() if line.startswith(("[E] ", "[!] "))]
    errors = [line for line in lines if line.startswith("[E]") and not _NO_CAUSE.search(line)]
    if library := _NO_VC_PLUGINS.search("\n".join(lines)):
        return (
            f"The graph needs TensorRT's own plugins from {library[1]}, which the builder cannot open. "
            "pip's wheels may lack it.\n"
            f"Install it on the builder, in TensorRT's version:  apt install libnvinfer-vc-plugin{library[2]}"
        )
    for line in lines:
        if node := _NODE.search(line):
            number, name, operator, function, cause = node.groups()
            if "convertDtype" in cause and (tensor := _INPUT.search(log)):
                return _short(f'TensorRT cannot take the element type of input "{tensor[1]}".')
            if cause.startswith("Invalid Node"):
                # The network said why, before the parser gave up.
                cause = _short(errors[0]) if errors and errors[0] != line else _thrown(log) or cause
            operator = operator or "".join(re.findall(r"^(?:import|check)(?!Input$)(\w+)", function))
            label = f' "{name}"' if name else "" if number == "-1" else f" {number}"
            return _short(f"{operator} node{label}: {_in_words(cause)}" if operator else _in_words(cause))
    if errors and (violated := _VIOLATED.search(errors[0])):
        return (
            f"{_cannot_run(*violated.groups())}\n"
            "Give dimensions that the graph needs to be equal one range, or a formula under dims."
        )
    if errors and "Attention operation was not supported by a dedicated kernel" in errors[0]:
        return (
            "TensorRT has no fused kernel for an Attention node of these sizes.\n"
            "To have it written out in plain operators, build the fp32 export with:  keep_fp32: [Attention]"
        )
    if errors and (layer := _NO_KERNEL.search(errors[0])):
        return _short(f'TensorRT has no kernel for layer "{layer[1]}".')
    # A log's heading, which names the toolchain and the command, is no cause.
    printed = [line for line in log.strip().splitlines() if not line.startswith(("# ", "$ "))]
    return _short("".join((errors or lines)[:1]) or "".join(printed[-1:]))


def _thrown(log: str) -> str:
    """The text of an exception inside the parser, which is logged on the line after the node's name."""
    thrown = re.search(r"INVALID_NODE: Invalid Node - .*\n\s*([^\[\s].*)", log)
    return thrown[1] if thrown else ""


def _in_words(cause: str) -> str:
    """The parser reports a C++ assertion: keep its message and drop its condition."""
    if cause == "false" or _NO_PLUGIN.search(cause):
        return NO_OPERATOR
    if "Non-zero zero point" in cause:
        return f"Its zero point is not 0. {QUANTISE_SYMMETRICALLY}"
    if quoted := re.search(r'&& "(.*)"$', cause):
        return quoted[1].replace('" "', "")
    return re.sub(r"^Assertion failed: .*?(?<!:): (?=\S)", "", cause)


def _short(line: str) -> str:
    for noise in _NOISE:
        line = re.sub(noise, "", line)
    line = line.strip() + ")" * (line.count("(") > line.count(")"))
    return line if len(line) <= _LONGEST else f"{line[:_LONGEST]}..."


def inconsistent_profile(log: str) -> str | None:
    """TensorRT only warns of a profile that cannot run at its min or max, and builds it all the same."""
    found = dict(reversed(_INCONSISTENT.findall(log)))
    lines = [_cannot_run(bound, detail) for bound, detail in reversed(found.items())]
    advice = "Narrow that range, or export the model so that it takes these sizes."
    return "\n".join([*lines, advice]) if lines else None


def _cannot_run(bound: str, detail: str) -> str:
    detail = re.sub(r"^I\w+Layer ", "", re.split(r"\.? (?:In \S+ at /|Instruction: )", detail)[0])
    node, colon, cause = detail.partition(": ")
    where = f'node "{node}": {cause}' if colon else detail
    return _short(f"The graph cannot run at its {bound.lower()} shapes: {where}.")


def is_parse_error(log: str) -> bool:
    return "Could not parse ONNX" in log or "Failed to parse ONNX" in log


def is_transient(cause: str) -> bool:
    return any(words in cause for words in _TRANSIENT)
