"""What this machine has seen of a channel: to serve it in an outage, and to notice a replay."""

import json
from contextlib import suppress

from farm.deploy.cache import lock
from farm.errors import BadInput, FarmError, IntegrityError
from farm.records import Step, decode
from farm.store.channels import require_trusted
from farm.store.signing import Keys
from farm.util.files import cache_root, write_atomic
from farm.util.hashing import canonical, hash_value

CHANNELS = "channels"
_KEPT_STEPS = 100


class ChannelState:
    """This machine's memory of one channel: the steps that it pulled from, and the newest it trusted."""

    def __init__(self, url: str, channel: str, keys: Keys) -> None:
        self._channel, self._keys = channel, keys
        self._name = hash_value([url, channel])
        self._steps_file = cache_root() / CHANNELS / f"{self._name}.steps.json"
        self._trusted_file = cache_root() / CHANNELS / f"{self._name}.trusted"
        self._steps_at_start: list[Step] = []
        self._trusted_at_start = 0

    def start_pull(self) -> None:
        """Note what this machine has seen, before the store is asked.

        Another pull may see a later step meanwhile, and that must not make this one's look like a replay.
        """
        self._steps_at_start = self.steps()
        self._trusted_at_start = self._newest_trusted() if self._keys.trusted else 0

    def steps(self) -> list[Step]:
        """The steps that were pulled from, the latest first."""
        with suppress(OSError, ValueError, TypeError, FarmError):
            documents = json.loads(self._steps_file.read_bytes())
            return [decode(Step, canonical(document), str(self._steps_file)) for document in documents]
        return []

    def last_sequence(self) -> int:
        """The step that was last pulled from, as of `start_pull`."""
        return self._steps_at_start[0].sequence if self._steps_at_start else 0

    def require_signed(self, step: Step) -> None:
        require_trusted(step, self._channel, self._keys)

    def require_trusted(self, step: Step, *, cached: bool = False) -> None:
        """Refuse a step that is not signed, or is older than a signed one that this machine has seen."""
        self.require_signed(step)
        if step.sequence >= self._trusted_at_start:
            return
        advice = (
            "The cache holds no newer pull of these models.\n"
            f"Pull while the store can be reached, or ask for the old one:  --manifest {step.manifest}"
            if cached
            else "A real rollback is a new step:  farm rollback\n"
            f"If the channel was started afresh on purpose, delete {self._trusted_file}"
        )
        raise IntegrityError(
            f'Step {step.sequence} of channel "{self._channel}" is older than step {self._trusted_at_start}, '
            f"which this machine has already seen. {advice}"
        )

    def remember(self, step: Step) -> None:
        if self.steps()[:1] == [step] and not self._is_newly_trusted(step):
            return
        try:
            with lock(self._name):
                if self._is_newly_trusted(step):
                    write_atomic(self._trusted_file, str(step.sequence).encode(), durable=True)
                others = [other for other in self.steps() if other != step]
                # Another pull may have finished with a later step while this one was under way.
                ahead = [s for s in others if s.sequence > step.sequence and s not in self._steps_at_start]
                ordered = [*ahead, step, *(other for other in others if other not in ahead)]
                # Only the fields that were written are signed, so only those are kept.
                documents = [s.model_dump(mode="json", exclude_unset=True) for s in ordered[:_KEPT_STEPS]]
                write_atomic(self._steps_file, canonical(documents), durable=True)
        except OSError as error:
            if self._is_newly_trusted(step):
                raise BadInput(
                    f"--trust has to note the newest step in {self._trusted_file}: {error.strerror}.\n"
                    "Set FARM_CACHE to a folder that you can write to."
                ) from error

    def _is_newly_trusted(self, step: Step) -> bool:
        return bool(self._keys.trusted) and step.sequence > self._newest_trusted()

    def _newest_trusted(self) -> int:
        try:
            return int(self._trusted_file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return 0
        except ValueError:
            raise IntegrityError(
                f"{self._trusted_file} is damaged, so an old step could pass for the newest. "
                "Delete it to go on."
            ) from None
