"""A wave64 simulator that executes the gfx90a, gfx942 and gfx950 binaries on a CPU. Tests enter by `posing.pose_as`.

    posing, hip                     CPU tensors as a GPU's, and the HIP entry points that the real driver calls
    code_object, assembly, program  from a loaded image to decoded instructions
    dispatch, waves, memory         the scheduler, and the state that instructions act on
    scalar, vector, packed, lanes,
    matrix, transfers               the instructions, as tables; `operands` and `floats` serve them

Semantics follow AMD's CDNA3 and CDNA4 ISA references and its matrix instruction calculator. Each numpy
operation serves many waves at once. docs/targets.md lists what the simulator cannot show.
"""
