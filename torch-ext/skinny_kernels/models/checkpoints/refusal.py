"""Why a checkpoint cannot be read."""


class UnsupportedError(ValueError):
    """The checkpoint may be sound, but holds a format that `load` does not compute."""


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"load cannot read this checkpoint: {what}. It reads linear layers and experts in FP8 (e4m3fn), with a scale "
        "for each tensor, output channel or 128x128 block; in integers of up to 8 bits; and in MXFP4 and NVFP4. To get "
        "one of those, open the 16-bit model with load(..., weights='fp8') or weights='int4'."
    )


def inconsistent(what: str, advice: str = "Download or export it again, into an empty folder") -> ValueError:
    """The checkpoint contradicts itself, so no other reader would be right either."""
    return ValueError(f"load cannot read this checkpoint: {what}. {advice}.")


def offloaded(name: str) -> ValueError:
    return ValueError(
        f"{name} is offloaded, so it cannot be repacked. Load the checkpoint on the CPU, save it with "
        "save_pretrained, and open that with load(folder, device_map=...)"
    )
