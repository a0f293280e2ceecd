"""The benchmarks' `--tune` option, which overrides the kernels' thresholds."""

import argparse

from jax_blocked import _native


def _override(text: str) -> str:
    name, _, value = text.partition("=")
    try:
        _native.set_tuning(name, int(value))
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no usable name=value: {error}") from None
    return text


def add_option(parser: argparse.ArgumentParser) -> None:
    """Each override takes effect as it is parsed."""
    now = ", ".join(f"{name}={value}" for name, value in _native.tuning().items())
    parser.add_argument(
        "--tune",
        action="append",
        default=[],
        type=_override,
        metavar="NAME=VALUE",
        help=f"overrides a threshold, and may be repeated. On this CPU: {now}",
    )


def adopt(values: dict[str, int]) -> None:
    """Gives a new process its parent's thresholds."""
    for name, value in values.items():
        _native.set_tuning(name, value)
