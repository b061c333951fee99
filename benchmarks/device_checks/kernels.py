"""Counts the kernels of a program that XLA has compiled for a GPU, and the bytes that they read and write."""

import math
import re
from collections import Counter
from typing import Any, NamedTuple

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
# These only name memory, or wait for an operation that is counted where it starts.
_FREE = re.compile(r"parameter|constant|bitcast|tuple|get-tuple-element|after-all|opt-barrier|.*-done")
_READS_A_PART = ("slice", "dynamic-slice", "gather")


class _Instruction(NamedTuple):
    size: int  # of its result, in bytes
    operation: str
    operands: list[str]
    attributes: str


_Computation = dict[str, _Instruction]


def count_kernels(text: str) -> dict[str, Any]:
    """Reads the text of a compiled program. A call of cuDNN or cuBLAS counts as one kernel.

    A kernel is taken to read each operand once, or the part that it slices, and to write its result once.
    That leaves out what the cache saves, and what a matrix product or a convolution reads again.
    """
    computations, entry = {}, None
    for is_entry, name, body in _COMPUTATION.findall(text):
        computations[name] = {
            name: _Instruction(_bytes(shape), operation, re.findall(r"%([\w.-]+)", operands), attributes)
            for name, shape, operation, operands, attributes in _INSTRUCTION.findall(body)
        }
        entry = name if is_entry else entry
    if entry is None:
        raise ValueError("The compiled program's text has no ENTRY computation.")
    kernels, moved = Counter[str](), Counter[str]()

    def visit(computation: _Computation, times: int) -> None:
        for instruction in computation.values():
            called = re.search(r"(?:calls|body|to_apply)=%([\w.-]+)", instruction.attributes)
            inner = computations[called[1]] if called else {}
            if instruction.operation == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
                visit(inner, times * (int(trips[1]) if trips else 1))
            elif instruction.operation in ("call", "async-start", "fusion-start"):
                visit(inner, times)
            elif not _FREE.fullmatch(instruction.operation):
                kind = _kind(instruction)
                kernels[kind] += times
                # The result of an operation that only starts here lists its operands again.
                read = (
                    0 if "-start" in instruction.operation else _bytes_read(instruction, computation, inner)
                )
                moved[kind] += times * (read + instruction.size)

    visit(computations[entry], 1)
    by_kind = {kind: {"kernels": kernels[kind], "bytes_moved": moved[kind]} for kind in sorted(kernels)}
    return {"bytes_moved": moved.total(), "kernels": kernels.total(), "by_kind": by_kind}


def _kind(instruction: _Instruction) -> str:
    if re.search(r"__cudnn\$conv", instruction.attributes):
        return "convolution"
    if re.search(r"__cudnn\$fmha", instruction.attributes):
        return "cudnn attention"
    if re.search(r"__cublas|__triton\w*_gemm", instruction.attributes):
        return "matrix product"
    if re.match(r"all-|reduce-scatter|collective-", instruction.operation):
        return instruction.operation.removesuffix("-start")
    return "other"


def _bytes_read(instruction: _Instruction, computation: _Computation, inner: _Computation) -> int:
    if instruction.operation == "fusion":
        return sum(_bytes_used(name, inner) for name, each in inner.items() if each.operation == "parameter")
    return sum(computation[name].size for name in instruction.operands)


def _bytes_used(parameter: str, fusion: _Computation) -> int:
    users = [instruction for instruction in fusion.values() if parameter in instruction.operands]
    if users and all(user.operation in _READS_A_PART and user.operands[0] == parameter for user in users):
        return min(sum(user.size for user in users), fusion[parameter].size)
    return fusion[parameter].size


def _bytes(shape: str) -> int:
    """Of one array, such as `bf16[8,64]{1,0}`, or of a tuple of them."""
    total = 0
    for kind, axes in re.findall(r"(\w+)\[([\d,]*)\]", shape):
        bits = re.search(r"\d+", kind)  # "pred" has none, and takes a byte
        total += math.prod(int(axis) for axis in axes.split(",") if axis) * (int(bits[0]) if bits else 8) // 8
    return total
