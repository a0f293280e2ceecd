"""Times work on run-time sizes against the same work on fixed shapes."""

import argparse
import collections
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_blocked as jb
from benchmarks.models.networks import NETWORKS, build
from benchmarks.models.rivals import THREADS
from benchmarks.timing import blocking, steady_turn

BATCH, LONGEST, WIDTH = 32, 512, 512  # Of the rows.
LARGEST, TOKENS, WORDS, REQUESTS = 448, 128, 30000, 200
NAMES = "MobileNetV2", "ResNet-18", "BERT"


def require_close(found: Any, expected: Any) -> None:
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if not np.abs(a - b).max() <= 1e-4 * np.abs(b).max():
            raise SystemExit("the results differ")


def report(title: str, ours: Any, rounds: int, **others: Any) -> None:
    """Each rival is a function and its arguments."""
    given = {"ours": ours, **others}
    rivals = {name: blocking(name, function, xs).run for name, (function, *xs) in given.items()}
    for name in others:
        require_close(rivals["ours"](), rivals[name]())
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            times[name] += steady_turn(call)[1]
    seconds = {name: statistics.median(samples) for name, samples in times.items()}
    ratios = (f"{seconds['ours'] / seconds[name]:.2f} of {name}" for name in others)
    print(f"{title:44}{seconds['ours'] * 1e3:9.1f} ms   {', '.join(ratios)}", flush=True)


def mlp(weights: Any, x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ weights[0]) @ weights[1]


def on_present_rows(weights: Any, x: jax.Array, lengths: jax.Array) -> jax.Array:
    return jb.map_rows(functools.partial(mlp, weights), jb.with_sizes(x, {1: lengths})).to_dense()


def on_all_rows(weights: Any, x: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(LONGEST)[:, None] < lengths[:, None, None], mlp(weights, x), 0)


def gradient(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda *arguments: jnp.square(function(*arguments)).sum(), (0, 1))


def time_rows(hidden: int, rounds: int) -> None:
    rng = np.random.default_rng(0)
    weights = [
        jax.device_put(rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5))
        for shape in ((WIDTH, hidden), (hidden, WIDTH))
    ]
    x = jax.device_put(rng.standard_normal((BATCH, LONGEST, WIDTH), np.float32))
    quarter = rng.permutation(np.linspace(0, LONGEST // 2, BATCH).round())
    for name, transform in ("forward", lambda function: function), ("gradient", gradient):
        ours, padded = (jax.jit(transform(f)) for f in (on_present_rows, on_all_rows))
        for fill, lengths in ("a quarter full", quarter), ("full", np.full(BATCH, LONGEST)):
            arguments = weights, x, jax.device_put(lengths.astype(np.int32))
            title = f"MLP of {hidden}, {name}, {fill}"
            report(title, (ours, *arguments), rounds, padded=(padded, *arguments))


@functools.cache
def network(name: str) -> nnx.Module:
    model = build(NETWORKS[name].define)
    model.eval()
    return model


@functools.cache
def compiled_once(name: str) -> Callable[..., Any]:
    """Of a padded batch, and a row of sizes: one that is shared, or one for each example."""
    model = network(name)

    def run(x: jax.Array, sizes: jax.Array) -> Any:
        xb = jb.with_sizes(x, {1 + axis: sizes[..., axis] for axis in range(sizes.shape[-1])})
        return jb.to_dense(jb.apply(lambda x: model(x), xb))

    return jax.jit(run)


def time_images(name: str, rounds: int) -> None:
    optimized = jax.jit(jb.optimize(lambda x: network(name)(x)))
    images = np.random.default_rng(0).standard_normal((8, LARGEST, LARGEST, 3), np.float32)
    for batch, size in itertools.product((1, 8), (224, LARGEST)):
        x, sizes = jax.device_put(images[:batch]), jnp.full((batch, 2), size, jnp.int32)
        ours, fixed = (compiled_once(name), x, sizes), (optimized, x[:, :size, :size])
        report(f"{name}, batch {batch} of {size}, ragged", ours, rounds, optimize=fixed)
        shared = compiled_once(name), x, sizes[0]
        report(f"{name}, batch {batch} of {size}, shared", shared, rounds, optimize=fixed)


def time_tokens(rounds: int) -> None:
    def padded(transform: Any, words: jax.Array) -> jax.Array:
        y = transform(lambda words: network("BERT")(words))(words)
        return jnp.where(jnp.repeat(words > 0, y.shape[1] // TOKENS, 1), y, 0)

    rng = np.random.default_rng(0)
    rivals = {"optimize": jb.optimize, "stock": lambda function: function}
    rivals = {name: jax.jit(functools.partial(padded, each)) for name, each in rivals.items()}
    quarter = rng.permutation(np.linspace(1, TOKENS // 2 - 1, 8).round())
    for fill, lengths in ("a quarter full", quarter), ("full", np.full(8, TOKENS)):
        sizes = lengths.astype(np.int32)[:, None]
        words = jax.device_put(
            rng.integers(1, WORDS, (8, TOKENS), np.int32) * (np.arange(TOKENS) < sizes)
        )
        ours = compiled_once("BERT"), words, jax.device_put(sizes)
        report(f"BERT, {fill}", ours, rounds, **{name: (f, words) for name, f in rivals.items()})


def padded_batch(requests: Sequence[np.ndarray], room: np.ndarray) -> np.ndarray:
    for request, row in zip(requests, room):
        row[tuple(map(slice, request.shape))] = request
    return room


def time_requests(name: str, rounds: int) -> None:
    """Ours copies each request into a buffer. ONNX Runtime gets its inputs ready to run."""
    from benchmarks.models import peers

    rng, is_text = np.random.default_rng(0), name == "BERT"
    if is_text:
        largest, dynamic = (TOKENS,), [0, 1]
        requests = [
            rng.integers(1, WORDS, n, np.int32) for n in rng.integers(4, TOKENS + 1, REQUESTS)
        ]
    else:
        largest, dynamic = (LARGEST, LARGEST, 3), [0, 2, 3]
        sizes = rng.integers(64, LARGEST + 1, (REQUESTS, 2))
        requests = [rng.standard_normal((*size, 3), np.float32) for size in sizes]
    model = peers.onnx_model(network(name), requests[0][None], dynamic=dynamic)
    session = peers.onnx_session(model, THREADS)
    for count in 1, 8:
        batches = [requests[first : first + count] for first in range(0, REQUESTS, count)]
        room = np.zeros((count, *largest), requests[0].dtype)
        rooms = (np.zeros((count, *np.max([x.shape for x in xs], 0)), room.dtype) for xs in batches)
        inputs = [peers.channels_first(padded_batch(*each)) for each in zip(batches, rooms)]

        def ours(batch: Sequence[np.ndarray], room: np.ndarray = room) -> np.ndarray:
            sizes = np.array([x.shape[:2] for x in batch], np.int32)
            return np.asarray(compiled_once(name)(padded_batch(batch, room), sizes))

        def theirs(x: np.ndarray) -> np.ndarray:
            return session.run(None, {"images": x})[0]

        # In a batch, ONNX Runtime counts an image's padding, so it is asked for each alone.
        for found, request in zip(ours(batches[0]), requests):
            [expected] = theirs(peers.channels_first(request[None]))
            require_close(found[: len(expected)], expected)
        times: list[list[float]] = [[], []]
        for _ in range(rounds):
            for seconds, call, given in zip(times, (ours, theirs), (batches, inputs)):
                start = time.perf_counter()
                collections.deque(map(call, given), 0)
                seconds.append(time.perf_counter() - start)
        own, other = map(statistics.median, times)
        title = f"{name}, requests in batches of {count}"
        print(
            f"{title:44}{own / REQUESTS * 1e3:9.1f} ms   {own / other:.2f} of ONNX Runtime",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rows", "images", "tokens", "requests"])
    parser.add_argument("--turns", type=int, default=7, help="the requests take a third as many")
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be positive")
    print(f"jax {jax.__version__}, {jb.isa()}, {THREADS} threads, f32; medians")
    sections = {
        "rows": [functools.partial(time_rows, hidden) for hidden in (512, 2048)],
        "images": [functools.partial(time_images, name) for name in NAMES[:2]],
        "tokens": [time_tokens],
        "requests": [functools.partial(time_requests, name) for name in NAMES],
    }
    for name in [options.only] if options.only else sections:
        for section in sections[name]:
            section(-(-options.turns // 3) if name == "requests" else options.turns)


if __name__ == "__main__":
    main()
