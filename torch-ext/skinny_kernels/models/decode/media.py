"""What a multimodal wrapper takes besides text. Its own code runs a prompt with images, and the steps need none."""

from collections.abc import Mapping
from typing import Any

_CONTENTS = ("pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs")
# Without contents, and with the positions given, these change nothing, unless they mark tokens that see one another.
_DESCRIPTIONS = (
    *("image_grid_thw", "image_sizes", "image_position_ids", "input_features_mask"),
    *("video_grid_thw", "second_per_grid_ts", "video_position_ids", "num_frames_per_video"),
    *("token_type_ids", "mm_token_type_ids"),
)
_NAMES = frozenset((*_CONTENTS, *_DESCRIPTIONS))


def without_media(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _NAMES}


def has_media(arguments: Mapping[str, Any], marks_name: str) -> bool:
    given, marks = [arguments.get(name) for name in _CONTENTS], arguments.get(marks_name)
    return any(each is not None and len(each) for each in given) or (marks is not None and bool(marks.any()))
