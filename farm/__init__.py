"""trt-farm: build TensorRT engines on Ray, publish them to a store, pull the one that fits.

Every name is imported on first use, so that a deploy host pays only for what it calls and the
builder process can load this package with nothing else installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_EXPORTS = {
    "farm.api.analyze": ("analyze", "AnalyzeResult", "AnalysisReport"),
    "farm.api.channel": ("ls", "logs", "rm", "LsResult", "LogsResult", "RmResult"),
    "farm.api.detached": ("status", "JobStatus"),
    "farm.api.device": ("device", "coverage", "CoverageResult", "DeviceCoverage"),
    "farm.api.doctor": ("doctor", "DoctorResult", "Finding"),
    "farm.api.import_engine": ("import_engine",),
    "farm.api.init": ("init",),
    "farm.api.jobs": ("inspect", "models", "schema", "get_config", "ModelInfo"),
    "farm.api.load": ("load",),
    "farm.api.maintenance": ("fsck", "gc", "pin", "mirror", "FsckResult", "GcResult", "PinResult"),
    "farm.api.policy": ("policy", "PolicyResult"),
    "farm.api.pull": ("pull", "watch"),
    "farm.api.release": ("promote", "rollback", "keygen", "MoveResult", "KeyPair"),
    "farm.api.history": ("history", "diff", "HistoryResult", "HistoryStep", "DiffResult"),
    "farm.api.fleet": ("fleet",),
    "farm.releases.fleet": ("FleetResult",),
    "farm.api.report": ("report", "ReportResult"),
    "farm.api.submit": ("plan", "submit", "build"),
    "farm.api.verify": ("verify", "VerifyResult", "VerifyReport"),
    "farm.compat.device": ("Device",),
    "farm.config.models": (
        "ModelConfig",
        "PartConfig",
        "TargetConfig",
        "BuilderConfig",
        "VerifyConfig",
        "EvaluateConfig",
        "ShapeOptions",
    ),
    "farm.config.registry": ("register",),
    "farm.deploy.check_summary": ("CheckSummary",),
    "farm.deploy.choose": ("Rejection",),
    "farm.deploy.results": ("PullResult", "PulledEngine", "PulledModel", "HeldBack"),
    "farm.deploy.watch": ("WatchEvent",),
    "farm.driver.results": ("SubmitResult", "BuildReport", "FaultyEngine"),
    "farm.errors": ("FarmError", "BadInput", "NoEngineFits", "IntegrityError", "StoreUnavailable"),
    "farm.graph.info": ("Source",),
    "farm.records": ("Entry", "Policy"),
    "farm.releases.diff": ("Change",),
    "farm.runtime.engine": ("Engine",),
    "farm.runtime.model": ("LoadedModel",),
    "farm.runtime.scratch": ("Scratch",),
    "farm.store.maintenance.fsck": ("Problem",),
    "farm.store.maintenance.mirror": ("MirrorResult",),
    "farm.util.progress": ("Event", "Progress"),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

# Editors and type checkers read the same names here. They must not see `__getattr__`, or a typo would pass.
if TYPE_CHECKING:
    from farm.api.analyze import AnalysisReport as AnalysisReport
    from farm.api.analyze import AnalyzeResult as AnalyzeResult
    from farm.api.analyze import analyze as analyze
    from farm.api.channel import LogsResult as LogsResult
    from farm.api.channel import LsResult as LsResult
    from farm.api.channel import RmResult as RmResult
    from farm.api.channel import logs as logs
    from farm.api.channel import ls as ls
    from farm.api.channel import rm as rm
    from farm.api.detached import JobStatus as JobStatus
    from farm.api.detached import status as status
    from farm.api.device import CoverageResult as CoverageResult
    from farm.api.device import DeviceCoverage as DeviceCoverage
    from farm.api.device import coverage as coverage
    from farm.api.device import device as device
    from farm.api.doctor import DoctorResult as DoctorResult
    from farm.api.doctor import Finding as Finding
    from farm.api.doctor import doctor as doctor
    from farm.api.fleet import fleet as fleet
    from farm.api.history import DiffResult as DiffResult
    from farm.api.history import HistoryResult as HistoryResult
    from farm.api.history import HistoryStep as HistoryStep
    from farm.api.history import diff as diff
    from farm.api.history import history as history
    from farm.api.import_engine import import_engine as import_engine
    from farm.api.init import init as init
    from farm.api.jobs import ModelInfo as ModelInfo
    from farm.api.jobs import get_config as get_config
    from farm.api.jobs import inspect as inspect
    from farm.api.jobs import models as models
    from farm.api.jobs import schema as schema
    from farm.api.load import load as load
    from farm.api.maintenance import FsckResult as FsckResult
    from farm.api.maintenance import GcResult as GcResult
    from farm.api.maintenance import PinResult as PinResult
    from farm.api.maintenance import fsck as fsck
    from farm.api.maintenance import gc as gc
    from farm.api.maintenance import mirror as mirror
    from farm.api.maintenance import pin as pin
    from farm.api.policy import PolicyResult as PolicyResult
    from farm.api.policy import policy as policy
    from farm.api.pull import pull as pull
    from farm.api.pull import watch as watch
    from farm.api.release import KeyPair as KeyPair
    from farm.api.release import MoveResult as MoveResult
    from farm.api.release import keygen as keygen
    from farm.api.release import promote as promote
    from farm.api.release import rollback as rollback
    from farm.api.report import ReportResult as ReportResult
    from farm.api.report import report as report
    from farm.api.submit import build as build
    from farm.api.submit import plan as plan
    from farm.api.submit import submit as submit
    from farm.api.verify import VerifyReport as VerifyReport
    from farm.api.verify import VerifyResult as VerifyResult
    from farm.api.verify import verify as verify
    from farm.compat.device import Device as Device
    from farm.config.models import BuilderConfig as BuilderConfig
    from farm.config.models import EvaluateConfig as EvaluateConfig
    from farm.config.models import ModelConfig as ModelConfig
    from farm.config.models import PartConfig as PartConfig
    from farm.config.models import ShapeOptions as ShapeOptions
    from farm.config.models import TargetConfig as TargetConfig
    from farm.config.models import VerifyConfig as VerifyConfig
    from farm.config.registry import register as register
    from farm.deploy.check_summary import CheckSummary as CheckSummary
    from farm.deploy.choose import Rejection as Rejection
    from farm.deploy.results import HeldBack as HeldBack
    from farm.deploy.results import PulledEngine as PulledEngine
    from farm.deploy.results import PulledModel as PulledModel
    from farm.deploy.results import PullResult as PullResult
    from farm.deploy.watch import WatchEvent as WatchEvent
    from farm.driver.results import BuildReport as BuildReport
    from farm.driver.results import FaultyEngine as FaultyEngine
    from farm.driver.results import SubmitResult as SubmitResult
    from farm.errors import BadInput as BadInput
    from farm.errors import FarmError as FarmError
    from farm.errors import IntegrityError as IntegrityError
    from farm.errors import NoEngineFits as NoEngineFits
    from farm.errors import StoreUnavailable as StoreUnavailable
    from farm.graph.info import Source as Source
    from farm.records import Entry as Entry
    from farm.records import Policy as Policy
    from farm.releases.diff import Change as Change
    from farm.releases.fleet import FleetResult as FleetResult
    from farm.runtime.engine import Engine as Engine
    from farm.runtime.model import LoadedModel as LoadedModel
    from farm.runtime.scratch import Scratch as Scratch
    from farm.store.maintenance.fsck import Problem as Problem
    from farm.store.maintenance.mirror import MirrorResult as MirrorResult
    from farm.util.progress import Event as Event
    from farm.util.progress import Progress as Progress
else:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'farm' has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name]), name)

    def __dir__() -> list[str]:
        return __all__
