import json

import jax
import numpy as np
from stored_programs import image_job, main_job, pack, spec

import jax_blocked as jb


def steps(fun, *args):
    return json.loads(jb.explain(fun, *args).to_json())


def test_main_job():
    @jax.jit
    def inner(xb):
        return jb.reshape(jb.view(jb.shuffle(xb, 2, axis=1), (0, 0, -1)), (0, -1))

    def job(x):
        return inner(jb.to_blocked(x, "nChw16c"))

    x = jax.ShapeDtypeStruct((32, 116, 28, 28), np.float32)
    found, padded = steps(job, x), 32 * 128 * 784 * 4
    assert [(s["operation"], s["kind"], s["bytes_moved"], s["padding_share"]) for s in found] == [
        ("reorder", "copy", padded, 12 / 128),
        ("shuffle", "copy", padded, 12 / 128),
        ("reshape", "view", 0, 12 / 128),
        ("reshape", "copy", 32 * 116 * 784 * 4, 0),
    ]
    assert found[0]["outputs"] == [
        {
            "shape": [32, 116, 28, 28],
            "layout": "aBcd16b",
            "blocks": [{"axis": 1, "size": 16}],
            "physical_shape": [32, 8, 28, 28, 16],
        }
    ]
    table = str(jb.explain(job, x)).splitlines()
    assert len(table) == 5
    assert all(text in table[1] for text in ("axis 1 in blocks of 16", "12,845,056", "9.4%"))


def test_conversions_slices_and_pixel_shuffles():
    args = np.ones((3, 24, 2, 2), np.float32), 2.0
    found = [(s["operation"], s["dtype"], s["bytes_moved"]) for s in steps(image_job, *args)]
    assert found == [
        ("convert", "float16", 3 * 24 * 4 * 2),
        ("slice", "float16", 3 * 8 * 4 * 2),
        ("pad", "float16", 3 * 8 * 16 * 2),
        ("depth_to_space", "float16", 3 * 8 * 64 * 2),
        ("space_to_depth", "float16", 3 * 8 * 16 * 2),
        ("quantize", "int8", 3 * 8 * 16),
        ("dequantize", "float32", 3 * 8 * 16 * 4),
    ]
    assert "float16 to int8" in str(jb.explain(image_job, *args))
    [view] = steps(lambda xb: (xb + 1)[None], jb.to_blocked(args[0], "nChw4c"))
    assert (view["operation"], view["kind"]) == ("slice", "view")


def test_loops_and_parts():
    def scanned(xs):
        return jax.lax.map(lambda x: jb.concatenate(jb.split(x, 2, 0), 1), xs)

    found = steps(scanned, np.ones((5, 4, 3), np.int8))
    summary = [(s["operation"], s["repeats"], s["bytes_moved"]) for s in found]
    assert summary == [("split", 5, 12), ("concatenate", 5, 12)]
    assert steps(lambda x: x + 1, 1.0) == []


def test_bounded_and_symbolic_dimensions():
    [packing] = steps(pack, np.ones((2, 4, 3)), np.int32([1, 1]))
    assert packing["outputs"][0]["shape"] == [{"min": 0, "max": 12}, 2]
    assert steps(main_job, spec("b, 12, 2, 2"))[0]["bytes_moved"] == "256*b"
    assert "b" in str(jb.explain(main_job, spec("b, 12, h, w")))
