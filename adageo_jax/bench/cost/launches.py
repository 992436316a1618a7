"""Counts the kernel launches of an executable that was compiled for a GPU."""

import re

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OPCODE = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"|max_iterations=(\d+)')
_CALLEES = re.compile(
    r"(?:body|condition|to_apply|calls|true_computation|false_computation)=%?([\w.-]+)"
    r"|branch_computations=\{([^}]*)\}"
)
_WITHOUT_KERNEL = frozenset(
    ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "copy-done", "async-done")
) | {"opt-barrier", "after-all", "add-dependency", "fusion-done"}


def count_kernel_launches(hlo_text: str) -> int:
    """Counts fusions, library calls and copies, times the trip counts of enclosing loops.

    A conditional counts as its longest branch. A library call may launch more than one kernel.
    """
    computations = list(_COMPUTATION.finditer(hlo_text))
    bodies = {match[2]: match[3] for match in computations}

    def count_instruction(line: str) -> int:
        opcode = _OPCODE.search(line)
        if not opcode or opcode[1] in _WITHOUT_KERNEL:
            return 0
        if opcode[1] not in ("while", "conditional", "call"):
            return 1
        callees = re.findall(r"[\w.-]+", " ".join(map("".join, _CALLEES.findall(line))))
        counts = [count_computation(name) for name in callees]
        if opcode[1] != "while":
            return max(counts)
        *_, trip_count = _TRIP_COUNT.findall(line)  # XLA's own count comes after the scope's name
        return int("".join(trip_count)) * sum(counts)

    def count_computation(name: str) -> int:
        return sum(map(count_instruction, bodies[name].splitlines()))

    return count_computation(next(match[2] for match in computations if match[1]))
