"""What jaxprs hold, on every version of JAX."""

import itertools
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

_PACKAGE, _INSTALLED = Path(__file__).parents[1], Path(jax.__file__).parents[1]
_LIBRARIES = tuple(
    f"{path}{os.sep}" for path in (_PACKAGE, _INSTALLED, sysconfig.get_path("stdlib"))
)


def opened(jaxpr: Any) -> Any:
    """Older versions of JAX keep a jaxpr's constants in a wrapper."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_plain_jit(equation: Any) -> bool:
    if equation.primitive.name != "jit":
        return False
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    placed = any(isinstance(s, jax.sharding.Sharding) for s in shardings) or any(layouts)
    return not placed and not params["compiler_options_kvs"]


def programs_in(equation: Any) -> list[Any]:
    hidden = getattr(equation.params.get("_prim"), "params", {})
    return list(map(opened, jaxprs_in_params({**equation.params, **hidden})))


def equations(equation: Any) -> Iterator[Any]:
    """It, and all within it."""
    yield equation
    for inner in programs_in(equation):
        yield from itertools.chain.from_iterable(map(equations, inner.eqns))


def count_unsliced(outer: Any, inner: Any) -> int:
    """Of a scan's variables, given with its body's. What is stacked has one more axis outside."""
    pairs = zip(outer, inner)
    return sum(getattr(a.aval, "shape", None) == getattr(b.aval, "shape", None) for a, b in pairs)


def _first_outside_libraries(lines: Iterable[tuple[str, Any]]) -> str | None:
    return next((f"{file}:{line}" for file, line in lines if not file.startswith(_LIBRARIES)), None)


def source_line(source_info: Any) -> str | None:
    """The innermost outside Python's own library and the installed packages."""
    frames = source_info.traceback.frames if source_info and source_info.traceback else ()
    return _first_outside_libraries((frame.file_name, frame.line_num) for frame in frames)


def users_line(error: BaseException | None = None) -> str | None:
    """The same for where an error was raised, or for the running code."""
    frames = [
        *traceback.extract_stack(),
        *traceback.extract_tb(error.__traceback__ if error else None),
    ]
    return _first_outside_libraries((frame.filename, frame.lineno) for frame in reversed(frames))
