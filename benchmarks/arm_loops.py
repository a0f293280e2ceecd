"""Models the inner loops of Arm's microkernels with llvm-mca. Nothing runs on an Arm CPU."""

import argparse
import collections
import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

_CPP = Path(__file__).parents[1] / "cpp"
_FILES = "product", "points", "outer_product", "rows", "pairs", "sheet_product"
_MULTIPLY = re.compile(r"(fmla|[su]dot|bfdot|smmla)\s")
_KERNEL = re.compile(r"\d(Multiply(?!Block)[A-Za-z]+?|[A-Za-z]+Tile|Correlate[A-Za-z]+?)I")
_FLAGS = "-std=c++17", "-O3", "-DNDEBUG", "-DJB_ISA=baseline", f"-I{_CPP}", "-S", "-o-"
_GCC_FLAGS = ("-fno-schedule-insns",)  # As cpp/CMakeLists.txt has them.
_CPUS = "neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2", "apple-m2"
_ITERATIONS = 200


def _output(command: list[str], text: str | None = None) -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def loops(assembly: str) -> Iterator[tuple[str, list[str]]]:
    """Each innermost one, with its function's name."""
    function, lines, labels = "", list[str](), dict[str, int]()
    for line in (line.partition("//")[0].strip() for line in assembly.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
            function = function if line.startswith(".") else line[:-1]
        elif line and not line.startswith((".", "#")):
            lines.append(line)
            target = line.split()[-1]
            if re.match(r"(b\.?\w\w|[ct]bn?z)\s", line) and target in labels:
                yield function, lines[labels[target] :]
                labels.clear()


def largest_loops(compiler: list[str]) -> dict[str, list[str]]:
    """For each kernel and instruction, the longest of the tile with the most sums."""
    flags = [*_FLAGS, *_GCC_FLAGS * ("clang" not in compiler[0])]
    found = collections.defaultdict(list)
    for name in _FILES:
        for function, body in loops(_output([*compiler, *flags, f"{_CPP}/nn/kernels/{name}.cc"])):
            products = list(filter(_MULTIPLY.match, body))
            kernel = _KERNEL.search(function)
            if not (products and kernel):
                continue
            instruction = products[0].split()[0]
            if name in ("pairs", "sheet_product") and instruction == "fmla":
                continue  # Post-ops.
            sums = {line.split()[1] for line in products}
            found[f"{kernel[1]} {instruction}"].append((len(sums), len(products), -len(body), body))
    return {name: max(tiles)[-1] for name, tiles in sorted(found.items())}


def cycles(mca: str, cpu: str, lines: list[str]) -> float | None:
    """None if that CPU's model lacks an instruction."""
    command = [mca, "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={_ITERATIONS}"]
    try:
        report = _output(command, "\n".join(lines))
    except subprocess.CalledProcessError:
        return None
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / _ITERATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    compilers = ["aarch64-linux-gnu-g++", "clang++ --target=aarch64-linux-gnu"]
    parser.add_argument("--compilers", nargs="+", default=compilers)
    parser.add_argument("--cpus", nargs="+", default=_CPUS)
    parser.add_argument("--mca", default="llvm-mca", help="that of LLVM 17 or later")
    options = parser.parse_args()
    print("The share of the rate that a loop's multiplications have alone, and its spills.")
    for compiler in options.compilers:
        print(f"\n{compiler:36}", *(f"{cpu:>12}" for cpu in options.cpus), "  spills")
        for name, body in largest_loops(shlex.split(compiler)).items():
            sides = list(filter(_MULTIPLY.match, body)), body
            pairs = ([cycles(options.mca, cpu, lines) for lines in sides] for cpu in options.cpus)
            shares = (f"{peak / own:12.0%}" if peak and own else " " * 12 for peak, own in pairs)
            spills = sum(bool(re.match(r"(ld|st)\w+\s+[qds]\d.*\[sp", line)) for line in body)
            print(f"{name:36}", *shares, f"{spills:8}", flush=True)


if __name__ == "__main__":
    main()
