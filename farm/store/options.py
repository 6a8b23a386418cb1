"""The options of everything that reads or writes a store."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, get_args

from farm.records import Level
from farm.store.signing import KeyPath, Keys, Trusted, load_keys
from farm.store.step_notes import CAUSES, Causes, Labels, StepNote, clean_causes
from farm.store.store import Store, StoreLike, open_store
from farm.util.options import Option, one_of
from farm.util.progress import Progress, silent

StoreOption = Annotated[
    StoreLike, Option("A folder or s3://bucket/prefix. Default: FARM_STORE, else ./.farm/store.")
]
Channel = Annotated[str, Option("The channel to use.")]
ChannelToMove = Annotated[
    str | None, Option("The channel to move. Needed unless the store has none but latest.")
]
ManifestDigest = Annotated[str | None, Option("Use this release, wherever the channel is.", metavar="DIGEST")]
Trust = Annotated[
    Trusted, Option("A public key to trust; repeatable. Default: FARM_TRUST.", metavar="PATH", many=True)
]
SingleWriter = Annotated[bool, Option("Promise that nothing else writes to the store meanwhile.")]
Message = Annotated[str | None, Option("Why the channel moves, for its history.")]
Reports = Annotated[
    str | os.PathLike[str] | None,
    Option("The folder or s3://bucket/prefix that devices --report to.", metavar="URL"),
]
MaxFailures = Annotated[
    str | None, Option("How many of a kind of GPU may fail on a release. Default: 5%.", metavar="PERCENT")
]
RELEASE = "A channel, CHANNEL@SEQUENCE or a manifest's digest."


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Which store to read, and whose signatures count."""

    store: StoreOption = None
    trust: Trust = None
    progress: Progress = silent

    @cached_property
    def opened(self) -> Store:
        return open_store(self.store)

    @cached_property
    def keys(self) -> Keys:
        return load_keys(trust=self.trust)


@dataclass(frozen=True, kw_only=True)
class Writing(Reading):
    """How to write to it."""

    sign_key: Annotated[
        KeyPath | None, Option("Sign with this private key (farm keygen).", metavar="PATH")
    ] = None
    single_writer: SingleWriter = False

    @cached_property
    def opened(self) -> Store:
        return open_store(self.store, single_writer=self.single_writer)

    @cached_property
    def keys(self) -> Keys:
        return load_keys(self.sign_key, self.trust)


@dataclass(frozen=True, kw_only=True)
class Noting:
    """What to write on a step."""

    labels: Annotated[
        Labels, Option("A label to record, like run=42; repeatable.", ("--label",), "KEY=VALUE", many=True)
    ] = None
    message: Message = None

    @property
    def note(self) -> StepNote:
        return StepNote.parse(self.labels, self.message)


@dataclass(frozen=True, kw_only=True)
class Waiving:
    """Which gates a release may pass."""

    allow: Annotated[
        Causes, Option(f"Waive a gate, on record; repeatable: {', '.join(CAUSES)}.", (), "CAUSE", many=True)
    ] = None

    @property
    def allowed(self) -> frozenset[str]:
        return clean_causes(self.allow)


@dataclass(frozen=True, kw_only=True)
class RequiringCheck:
    """How far an engine has to be checked."""

    require_check: Annotated[
        str | None, Option("Accept only engines checked this far.", metavar="loaded|compared")
    ] = None

    @property
    def check_level(self) -> Level | None:
        levels: tuple[Level, ...] = get_args(Level)
        return None if self.require_check is None else one_of("--require-check", self.require_check, levels)
