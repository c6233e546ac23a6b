"""A manifest's own checksum. `publish` runs this file without torch, so it imports nothing of the package."""

import hashlib
import json
from typing import Any


def is_intact(manifest: dict[str, Any]) -> bool:
    """Whether the fields are as they were compiled. A wrong offset or block size would be launched all the same."""
    claimed = manifest["sha256"]
    fields = {name: value for name, value in manifest.items() if name != "sha256"}
    return claimed == hashlib.sha256(json.dumps(fields).encode()).hexdigest()
