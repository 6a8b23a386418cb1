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
        self._steps = cache_root() / CHANNELS / f"{self._name}.steps.json"
        self._floor = cache_root() / CHANNELS / f"{self._name}.trusted"
        self._known: list[object] = []
        self._least = 0

    def mark(self) -> None:
        """Note what this machine has seen, before the store is asked.

        Another pull may see a later step meanwhile, and that must not make this one's look like a replay.
        """
        self._known = self._documents()
        self._least = self._newest_trusted() if self._keys.trusted else 0

    def steps(self) -> list[Step]:
        """The steps that were pulled from, the latest first."""
        with suppress(ValueError, FarmError):
            return [decode(Step, canonical(step), str(self._steps)) for step in self._documents()]
        return []

    def last_sequence(self) -> int:
        """The step that was last pulled from, as of `mark`."""
        last = self._known[0] if self._known else None
        sequence = last.get("sequence") if isinstance(last, dict) else None
        return sequence if isinstance(sequence, int) else 0

    def require_signed(self, step: Step) -> None:
        require_trusted(step, self._channel, self._keys)

    def require_trusted(self, step: Step) -> None:
        self.require_signed(step)
        if step.sequence < self._least:
            raise IntegrityError(
                f"{self._too_old(step)} A real rollback is a new step:  farm rollback\n"
                f"If the channel was started afresh on purpose, delete {self._floor}"
            )

    def require_servable(self, step: Step) -> None:
        """`require_trusted` for a step from the cache, with advice that suits an outage."""
        self.require_signed(step)
        if step.sequence < self._least:
            raise IntegrityError(
                f"{self._too_old(step)} The cache holds no newer pull of these models.\n"
                f"Pull while the store can be reached, or ask for the old one:  --manifest {step.manifest}"
            )

    def _too_old(self, step: Step) -> str:
        return (
            f'Step {step.sequence} of channel "{self._channel}" is older than step {self._least}, which this '
            "machine has already seen."
        )

    def remember(self, step: Step) -> None:
        # Only the fields that were written are signed, so only those are kept.
        document = step.model_dump(mode="json", exclude_unset=True)
        if self._documents()[:1] == [document] and not self._raises_floor(step):
            return
        try:
            with lock(self._name):
                if self._raises_floor(step):
                    write_atomic(self._floor, str(step.sequence).encode(), durable=True)
                others = [other for other in self._documents() if other != document]
                ahead = [other for other in others if self._overtook(other, step)]
                ordered = [*ahead, document, *(other for other in others if other not in ahead)]
                write_atomic(self._steps, canonical(ordered[:_KEPT_STEPS]), durable=True)
        except OSError as error:
            if self._raises_floor(step):
                raise BadInput(
                    f"--trust has to note the newest step in {self._floor}: {error.strerror}.\n"
                    "Set FARM_CACHE to a folder that you can write to."
                ) from error

    def _overtook(self, document: object, step: Step) -> bool:
        """Whether another pull finished with a later step while this one was under way."""
        sequence = document.get("sequence") if isinstance(document, dict) else None
        return isinstance(sequence, int) and sequence > step.sequence and document not in self._known

    def _documents(self) -> list[object]:
        with suppress(OSError, ValueError):
            if isinstance(documents := json.loads(self._steps.read_bytes()), list):
                return documents
        return []

    def _raises_floor(self, step: Step) -> bool:
        return bool(self._keys.trusted) and step.sequence > self._newest_trusted()

    def _newest_trusted(self) -> int:
        try:
            return int(self._floor.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return 0
        except ValueError:
            raise IntegrityError(
                f"{self._floor} is damaged, so an old step could pass for the newest. Delete it to go on."
            ) from None
