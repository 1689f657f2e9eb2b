"""Links a core's LLVM IR with Huawei's library, and optimises the two together, as `bisheng` is told to."""

import re
from functools import cache
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import llvmlite.binding as llvm

from triton_qsa.core.files import lock, replace_file
from tune.compiler import installed, kept_path
from tune.native import this_cpu

_SYMBOL = re.compile(r'@([\w.$]+|"[^"]+")')
_DEFINITION = re.compile(r"^(?:define .*?^}|(?:declare |@).*?)$", re.MULTILINE | re.DOTALL)
_SHARED = "shared lines"


@cache
def _library(bitcode: str) -> ZipFile:
    """Each symbol's text under its name. A kernel needs few of them, and to link all would take seconds."""
    kept = kept_path(installed(), bitcode)
    with lock(kept):
        if not kept.exists():
            text = str(llvm.parse_bitcode(Path(bitcode).read_bytes()))
            with ZipFile(draft := kept.with_suffix(".zip"), "w", ZIP_DEFLATED, compresslevel=1) as archive:
                for definition in _DEFINITION.findall(text):
                    archive.writestr(_SYMBOL.findall(definition)[0], re.sub(r",? comdat(\(\S+\))?", "", definition))
                archive.writestr(
                    _SHARED, "\n".join(re.findall(r"^(?:target |%|attributes |!\d).*", text, re.MULTILINE))
                )
            draft.rename(kept)
    return ZipFile(kept)


def _needed_part(bitcode: str, wanted: set[str]) -> str:
    library, texts = _library(bitcode), dict[str, str]()
    wanted = wanted & set(library.namelist())
    while wanted:
        texts[name] = text = library.read(name := wanted.pop()).decode()
        wanted |= set(_SYMBOL.findall(text)) - set(texts)
    return "\n".join([library.read(_SHARED).decode(), *(texts[name] for name in sorted(texts))])


def _link(stream: str, function: str) -> str:
    module = llvm.parse_assembly(stream)
    for bitcode in re.findall(r"-cce-link-aicore-ll-module (.+?\.bc)", stream):
        wanted = {own.name for own in module.functions if own.is_declaration and not own.name.startswith("llvm.")}
        module.link_in(llvm.parse_assembly(_needed_part(bitcode, wanted)))
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != function:
            symbol.linkage = "internal"
    # The chip has no C library, so a loop must not become a call of `memcpy`.
    text = re.sub(r'"target-(cpu|features)"="[^"]*"', "", str(module))
    module = llvm.parse_assembly(
        re.sub(r"^(define .*\)( \w*unnamed_addr)?)", r'\1 "no-builtins"', text, flags=re.MULTILINE)
    )

    options = llvm.create_pipeline_tuning_options(2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = options.loop_unrolling = False
    builder = llvm.create_pass_builder(this_cpu(2), options)
    builder.getModulePassManager().run(module, builder)
    return str(module)


def link(stream: str, function: str) -> str:
    """What is left is scalar code, and a call of `llvm.hivm.*` for each other machine instruction."""
    kept = kept_path(installed(), Path(__file__).read_text(), stream.partition("\n")[2])
    with lock(kept):
        if not kept.exists():
            replace_file(kept, _link(stream, function).encode())
        return kept.read_text()
