"""The two ways in which a simulated launch fails."""


class Fault(Exception):
    """The kernel, or its launch, did something that is wrong on hardware or right only by luck."""


class Unsupported(Exception):
    """The binary uses something that the simulator does not model, and will not guess at."""
