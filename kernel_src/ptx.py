"""One edit to the PTX that Triton generates."""

import re
from typing import Any

# Triton's extra warps loop, reading a byte of shared memory that names their next job.
_READ_JOB = re.compile(r"(barrier\.sync\s+1;\n(?:.*\n){0,4}?\s*)ld\.shared\.b8\s+(%rs\d+), \[.*\];")


def drop_job_dispatch(ptx: str) -> str:
    """Warps that end in `hopper.retire_warps` have just one job, number 0, so they need not read it.

    compute-sanitizer's racecheck also reports that read as a race, though a barrier orders it.
    """
    if "24; exit;" not in ptx:
        return ptx
    edited, count = _READ_JOB.subn(r"\1mov.b16 \2, 0;", ptx)
    if count != 1:
        raise RuntimeError(f"Expected one read of a job number in the PTX, and found {count}")
    return edited


def add_edit(backend: Any, stages: dict[str, Any], *_: Any) -> None:
    """For Triton's `add_stages_inspection_hook`. Its cache does not see this code: clear it after a change here."""
    if generate := stages.get("ptx"):
        stages["ptx"] = lambda source, metadata: drop_job_dispatch(generate(source, metadata))
