"""The stand-in's input from the instruction stream: a core's LLVM IR, with Huawei's library linked in.

`link` joins the two, and `native` compiles their scalar code for this CPU. That code calls a `core.StreamCore` for
each machine instruction. `scalar`, `copies`, `vector`, `reorder` and `cube` say what each of those means.

The meanings are those of Huawei's Ascend C pages. AscendNPU-IR's `lib/Template` names the operands, and the shifts and
masks in its bitcode place them.
"""

from tune.chip.stream import copies, cube, reorder, scalar, vector

__all__ = ["copies", "cube", "reorder", "scalar", "vector"]  # Importing one registers its instructions.
