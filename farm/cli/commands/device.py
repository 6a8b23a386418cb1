"""farm device"""

from farm.api.device import device
from farm.cli import selection
from farm.cli.common import Outcome, say
from farm.cli.display import showing_progress


def command(gpu: selection.Gpu = 0, runtime: selection.Runtime = None) -> Outcome:
    """Describe this machine's GPU and TensorRT. Save --json as a file for --device."""
    with showing_progress() as progress:
        found = device(gpu, runtime=runtime, progress=progress)

    def show() -> None:
        for key, value in found.model_dump(exclude={"runtimes"}, exclude_none=True).items():
            say(f"{key}: {value}")
        say("runtimes:" if found.runtimes else "runtimes: none")
        for name, version in found.runtimes.items():
            say(f"  {name}: {version}")

    return Outcome(found.to_json(), show)
