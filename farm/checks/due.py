"""Which checks an entry still lacks, and where they can be made."""

from collections.abc import Iterator, Sequence

from farm.checks.keys import CURRENT, WITHOUT_GRAPH, distance
from farm.checks.narrowing import with_checks
from farm.checks.verdicts import Verdicts
from farm.compat.device import Device
from farm.compat.gpus import gpu_model
from farm.compat.rules import incompatibility
from farm.planner.requirements import Node, Requirements
from farm.records import Entry, Level


def gpus_for(entry: Entry, nodes: Sequence[Node]) -> Iterator[Requirements]:
    """Each kind of GPU and toolchain among the nodes that can load the engine."""
    kinds = {(gpu.name, gpu.cc, n.os, n.arch, n.l4t, n.toolchains): None for n in nodes for gpu in n.gpus}
    for name, cc, system, arch, l4t, toolchains in kinds:
        for each in toolchains:
            runtimes = {each.runtime: each.version}
            device = Device(gpu=name, cc=cc, os=system, arch=arch, l4t=l4t, cuda=each.cuda, runtimes=runtimes)
            if incompatibility(entry, device) is None:
                gpu = gpu_model(name)
                yield Requirements(
                    each.runtime, each.version, each.cuda, (cc,), gpu, system, arch, l4t, each.image
                )


def judged_on(entry: Entry, verdicts: Verdicts, *, with_graph: bool, insist: bool) -> set[tuple[str, str]]:
    """The CCs and versions on which another check would tell nothing new.

    A pass that compared nothing, as for want of memory, is not enough where the graph is at hand and we
    `insist` on a comparison, or need one to clear a failure.
    """
    must_compare = with_graph and (insist or bool(verdicts.failures(entry)))
    return {
        (record.check.cc, record.check.version)
        for record in verdicts.of(entry)
        if distance(record.check, entry) <= (CURRENT if with_graph else WITHOUT_GRAPH)
        and (record.failure or record.check.level == "compared" or not must_compare)
    }


def short_of(level: Level | None, entry: Entry, ccs: Sequence[str], verdicts: Verdicts) -> list[str]:
    """Those of the CCs on which the engine has neither reached a level by today's rule nor failed."""
    if level is None:
        return []
    failures = (record.check for record in verdicts.failures(entry))
    failed = {check.cc for check in failures if check.version == entry.built_for.version}
    checked = verdicts.applied(entry)
    if level == "compared":
        checked = with_checks(checked, (check for check in checked.checks if not check.is_by_earlier_rule))
    return [cc for cc in ccs or entry.built_for.cc if not checked.reaches(level, cc) and cc not in failed]
