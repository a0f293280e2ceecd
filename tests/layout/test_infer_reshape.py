import importlib
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from onnx.backend.test.case import node as onnx_cases

import jax_blocked as jb
from jax_blocked import Bounded as B


@pytest.mark.parametrize(
    ("shape", "target", "allowzero", "expected"),
    [
        ((2, 3, 4), (-1, 4), False, (6, 4)),
        ((2, 3, 4), (-1, 0), False, (8, 3)),
        ((0, 3, 4), (0, -1), False, (0, 12)),
        ((0, 4), (-1, 2), False, (0, 2)),
        ((0, 3), (0, 2), False, (0, 2)),
        ((2, 0, 3), (7, 0), False, (7, 0)),
        ((0, B(1, 8), 3), (0, 100), False, (0, 100)),
        ((2, 0), (1, 2, 0), True, (1, 2, 0)),
        ((1, 32, 5, 5), (-1, 2, 4, 4, 5, 5), True, (1, 2, 4, 4, 5, 5)),
        ((65536, 65536, 2), (2, -1), False, (2, 4294967296)),
        ((), (1, -1), False, (1, 1)),
        ((1, 1), (), False, ()),
        ((B(1, 8), 3, 4), (0, -1), False, (B(1, 8), 12)),
        ((B(1, 8), 3), (-1, 2), False, (B(3, 12), 2)),
        ((B(1, 8), 3), (2, 6), False, (2, 6)),
        ((B(1, 8), 3), (-1, 24), False, (1, 24)),
        ((B(4, 4), 3), (0, -1), False, (4, 3)),
        ((B(1, 8), 0), (-1, 5), False, (0, 5)),
        ((B(1, 4), B(2, 3), 4), (-1, 2), False, (B(4, 24), 2)),
        ((B(0, None), 3, 4), (-1, 4), False, (B(0, None), 4)),
        ((B(1, 9 * 10**9), 3), (-1, 7), False, (B(3, 3857142855), 7)),
        ((B(1, 10**10), B(1, 10**10)), (-1, 2**31), False, (B(1, 10**20 // 2**31), 2**31)),
    ],
)
def test_results(shape, target, allowzero, expected):
    assert jb.infer_reshape(shape, target, allowzero=allowzero) == expected


@pytest.mark.parametrize(
    ("shape", "target", "allowzero", "message"),
    [
        ((2, 3, 4), (-1, -1), False, "only one -1"),
        ((2, 3, 4), (-2, -12), False, "only negative"),
        ((2, 3, 4), (0, 5), False, "12 and 5"),
        ((2, 3, 4), (-1, 5), False, "5 does not divide 24"),
        ((0, 4), (0, -1), True, "ambiguous"),
        ((2, 0), (1, 2, 0), False, "allowzero=True"),
        ((-1, 4), (2, 2), False, "Bounded"),
        ((None, 4), (2, 2), False, "Bounded"),
        ((2**40, 2**40), (-1,), False, "limit"),
        ((0,), (2**40, 2**40, 0), True, "limit"),
        ((4,), range(10**12), False, "limit"),
        ((B(1, 8), 3), (100,), False, "3..24"),
        ((B(5, 7),), (-1, 4), False, "multiple of 4"),
        ((B(0, 512), 768), (-1, 769), False, "other than 0"),
        ((B(1, 2), B(1, 2)), (3,), False, "no size in range"),
    ],
)
def test_errors(shape, target, allowzero, message):
    with pytest.raises(jb.ShapeError, match=f"infer_reshape: .*{message}"):
        jb.infer_reshape(shape, target, allowzero=allowzero)


def test_targets_as_models_supply_them():
    for target in ([-1, 4], np.array([-1, 4]), jnp.array([6, 4]), (np.int8(6), jnp.array(4))):
        result = jb.infer_reshape(np.array([2, 3, 4]), target)
        assert result == (6, 4) and {type(dim) for dim in result} == {int}
    for target in (24, -1, np.int64(24), np.array(24)):
        assert jb.infer_reshape([2, 3, 4], target) == (24,)


@pytest.mark.parametrize(
    "target", [(6.0, 4), np.array([6.0, 4.0]), (True, 24), "24", None, {6, 4}, [[6, 4]], (B(1, 6),)]
)
def test_targets_that_are_not_integers(target):
    with pytest.raises(TypeError, match="target"):
        jb.infer_reshape((2, 3, 4), target)


def test_bad_bounds():
    for low, high in [(-1, 4), (5, 4)]:
        with pytest.raises(jb.ShapeError, match="min <= max"):
            B(low, high)
    with pytest.raises(TypeError, match="integer"):
        B(1.5)


def test_symbolic():
    b, h = jax.export.symbolic_shape("b, h")
    assert jb.infer_reshape((b, 6, h), (0, -1)) == (b, 6 * h)
    assert jb.infer_reshape((b, 6, h), (-1, 2, h)) == (3 * b, 2, h)
    assert jb.infer_reshape((b, B(0, 5), 4), (-1, 4)) == (B(0, 5 * b), 4)
    assert jb.infer_reshape((b, B(0, 4), 3), (b, -1)) == (b, B(0, 12))
    for target in [(-1, 2), (6,), (h, -1)]:
        with pytest.raises(jb.ShapeError, match="every value of the symbols"):
            jb.infer_reshape((b, 3), target)


RANGES = [B(low, high) for low in range(5) for high in range(low + 1, 7, 2)]


@pytest.mark.parametrize("count", [1, 2])
def test_bounds_against_brute_force(count):
    for dims in itertools.product(RANGES, repeat=count):
        sizes = itertools.product(*(range(dim.min, dim.max + 1) for dim in dims))
        products = {math.prod(size) for size in sizes}
        for static, known in itertools.product([1, 3, 4], [1, 2, 5, 6, 7, 12, 20]):
            shape, counts = (*dims, static), {product * static for product in products}
            if known in counts:
                assert jb.infer_reshape(shape, (known,)) == (known,)
            else:
                with pytest.raises(jb.ShapeError):
                    jb.infer_reshape(shape, (known,))

            reachable = [count // known for count in counts if count % known == 0]
            if not any(reachable):
                with pytest.raises(jb.ShapeError):
                    jb.infer_reshape(shape, (-1, known))
                continue
            dim, _ = jb.infer_reshape(shape, (-1, known))
            low, high = (dim.min, dim.max) if isinstance(dim, B) else (dim, dim)
            assert isinstance(dim, int) == (low == high)
            assert -(-min(counts) // known) <= low <= min(reachable)
            assert max(reachable) <= high <= max(counts) // known
            assert count > 1 or (low, high) == (min(reachable), max(reachable))


@pytest.mark.slow
@pytest.mark.any_jax
def test_onnx_reshape_node_cases():
    # The public collector would keep later tests from getting any other operator's cases.
    importlib.import_module(f"{onnx_cases.__name__}.reshape")
    cases = [c for c in onnx_cases._NodeTestCases if c.model.graph.node[0].op_type == "Reshape"]
    assert len(cases) >= 10
    for case in cases:
        [node], [((x, target), (expected,))] = case.model.graph.node, case.data_sets
        allowzero = next((a.i for a in node.attribute if a.name == "allowzero"), 0)
        assert jb.infer_reshape(x.shape, target, allowzero=allowzero) == expected.shape
        for array in (x, jb.to_blocked(x, "aBc2b")):
            oracle.assert_same_bits(jb.reshape(array, target, allowzero=allowzero), expected)
