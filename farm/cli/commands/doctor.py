"""`farm doctor`."""

from farm.api.doctor import DoctorResult, doctor
from farm.cli.command import runs
from farm.cli.display import say


@runs(doctor)
def doctor_command(diagnosis: DoctorResult) -> None:
    """Check toolchains, GPUs, cluster, store and hub token."""
    for finding in diagnosis.findings:
        say(f"{finding.state:<9}{finding.topic:<12}{finding.detail}")
        if finding.remedy:
            say(f"{'':<21}{finding.remedy}")
