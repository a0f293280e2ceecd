"""A traced function as a value: equal for those that compute the same, and holding no array.

An eager call traces its function anew, and caches only the compilation, by this.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Literal

from jax_blocked._xla.jaxprs import equations, is_plain_jit, opened
from jax_blocked._xla.keys import NoKeyError, clamp_rules, equation_key, pure_rule, value_key

# An operand's position, a step's position and which of its results, or a number.
_Atom = int | tuple[int, int] | Literal


class _Step(NamedTuple):
    equation: Any
    inputs: list[_Atom]
    names: Any


def as_program(
    jaxpr: Any, operands: Sequence[Any], *, keeps_rules: bool = False
) -> tuple[Program, list[Any]]:
    """With its operands, which then end with its constants. Without rules, it can only be run."""
    flattening = _Flattening(operands, keeps_rules=keeps_rules)
    outputs = flattening.add(jaxpr, range(len(operands)), source_info_util.current_name_stack()[:0])
    return Program(tuple(flattening.steps), outputs, keeps_rules), flattening.operands


def has_callers_rule(equation: Any) -> bool:
    has_rule = equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    return has_rule and not pure_rule(equation)


def _without_rules(param: Any) -> Any:
    """Of a loop or a branch."""
    if type(param) is tuple:
        return tuple(map(_without_rules, param))
    if not isinstance(param, ClosedJaxpr):
        return param

    def run(*operands: Any) -> list[Any]:
        program, everything = as_program(param, operands)
        return program(*everything)

    return jax.make_jaxpr(run)(*param.in_avals)


class _Flattening:
    """Inlines calls, so that their constants become operands too."""

    def __init__(self, arrays: Sequence[Any], *, keeps_rules: bool) -> None:
        self.operands, self._keeps_rules = list(arrays), keeps_rules
        self.steps: list[_Step] = []
        self._positions: dict[int, int] = {}

    def add(self, jaxpr: Any, inputs: Sequence[_Atom], names: Any) -> list[_Atom]:
        body = opened(jaxpr)
        known: dict[Any, _Atom] = dict(zip(body.invars, inputs, strict=True))
        known.update(zip(body.constvars, map(self._operand, jaxpr.consts), strict=True))

        def read(atom: Any) -> _Atom:
            if not isinstance(atom, Literal):
                return known[atom]
            if np.ndim(atom.val):
                return self._operand(atom.val)
            # It may be a view of an array that changes in place.
            return Literal(copy.deepcopy(atom.val), atom.aval)

        for equation in body.eqns:
            given = list(map(read, equation.invars)), names + equation.source_info.name_stack
            if (callee := self._callee(equation)) is not None:
                results = self.add(callee, *given)
            else:
                results = [(len(self.steps), i) for i in range(len(equation.outvars))]
                self.steps.append(_Step(self._runnable(equation), *given))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, body.outvars))

    def _operand(self, constant: Any) -> int:
        if id(constant) not in self._positions:
            self._positions[id(constant)] = len(self.operands)
            # A transfer guard would refuse it as an argument, though not as a constant.
            is_numpy = isinstance(constant, np.ndarray)
            self.operands.append(jax.device_put(constant) if is_numpy else constant)
        return self._positions[id(constant)]

    def _runnable(self, equation: Any) -> Any:
        is_loop = equation.primitive.name in ("cond", "scan", "while")
        if self._keeps_rules or not is_loop or not any(map(has_callers_rule, equations(equation))):
            return equation
        return equation.replace(params={k: _without_rules(v) for k, v in equation.params.items()})

    def _callee(self, equation: Any) -> Any:
        if is_plain_jit(equation):
            return equation.params["jaxpr"]
        if not self._keeps_rules and has_callers_rule(equation):
            return equation.params["call_jaxpr"]
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[_Step, ...]
    outputs: list[_Atom]
    keeps_rules: bool

    @functools.cached_property
    def key(self) -> Hashable | None:
        """Equal for programs that do the same. None for one that holds code or large arrays."""

        def atom_key(atom: _Atom) -> Hashable:
            return value_key(atom) if isinstance(atom, Literal) else atom

        try:
            steps = [(equation_key(e), *map(atom_key, inputs)) for e, inputs, _ in self.steps]
            rules = [clamp_rules(step.equation) for step in self.steps if self.keeps_rules]
        except NoKeyError:
            return None
        return tuple(steps), tuple(map(atom_key, self.outputs)), tuple(rules)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.key == other.key

    def __call__(self, *operands: Any) -> list[Any]:
        results: list[Sequence[Any]] = []

        def read(atom: _Atom) -> Any:
            if isinstance(atom, Literal):
                return atom.val
            return operands[atom] if isinstance(atom, int) else results[atom[0]][atom[1]]

        for equation, inputs, names in self.steps:
            primitive, traceback = equation.primitive, equation.source_info.traceback
            with source_info_util.user_context(traceback, name_stack=names), equation.ctx.manager:
                y = primitive.bind(*map(read, inputs), **primitive.get_bind_params(equation.params))
            results.append(y if primitive.multiple_results else [y])
        return list(map(read, self.outputs))
