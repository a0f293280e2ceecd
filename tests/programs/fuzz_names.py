"""Fuzzes the name parser: any text gives a canonical layout or a LayoutError."""

import pickle
import sys

import atheris

with atheris.instrument_imports(include=["jax_blocked"]):
    import jax_blocked as jb

TOKENS = [
    *"abcdefnhwgoizyxABCN_ 0123456789",
    *("16", "nChw", "OIhw", "nhwc", "bs_", "fs_", "_fsv", "_bsv", "yx", "CHW", "HWC", "NC1HWC0"),
    *("k", "LINEAR", "DLA_", "NC/", "HW", "FRACTAL_", "dnnl_", "format_tag::", "trt.", "ldgo", "t"),
    *("src_f32", ":", ":blocked:", ":any:", "aBcd", ":f0", "*", "[", ",", "]", "...", "?"),
    *("os_", "is_", "gs_", "_osv", "_isv", "_isa", "_gsv", "__ai", "bfvuw"),
]


def check(raw):
    data = atheris.FuzzedDataProvider(raw)

    def text(limit):
        if data.ConsumeBool():
            return data.ConsumeUnicode(limit)
        return "".join(
            data.PickValueInList(TOKENS) for _ in range(data.ConsumeIntInRange(0, limit))
        )

    axes = text(6) if data.ConsumeBool() else None
    name = text(40)
    try:
        layout = jb.Layout(name, axes)
    except jb.LayoutError:
        return
    assert layout == jb.Layout(layout.tag(26)) == pickle.loads(pickle.dumps(layout))
    assert layout == jb.Layout(f" {name.swapcase()} ", axes)
    assert len(layout.physical_shape((3,) * 26)) >= 26 and repr(layout)


atheris.Setup(sys.argv, check)
atheris.Fuzz()
