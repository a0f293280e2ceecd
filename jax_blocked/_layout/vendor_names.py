"""Rewrites the names in vendors' headers, documents and logs as oneDNN tags.

Names arrive in lower case. A function for one vendor returns None for a name that is not theirs.
"""

import re

# V, U and W are clDNN's spatial axes beyond three. As capitals, only its names can bring them in.
ACTIVATION_LETTERS = "ncVUWdhw"
WEIGHT_LETTERS = "goidhw"
_CLDNN_ACTIVATIONS = "bfvuwzyx"
_CLDNN_WEIGHTS = "goizyx"
_FROM_CLDNN = str.maketrans(_CLDNN_ACTIVATIONS, ACTIVATION_LETTERS)

_QUALIFIERS = re.compile(
    r"(?:::)?(?:(?:nvinfer1|tensorrt|trt|tensorformat|pluginformat"
    r"|dnnl|mkldnn|impl|memory|format_tag|format_kind|tag"
    r"|ov|intel_gpu|cldnn|format|type|layout|ge|acl)(?:::|[._]))*"
)

_TENSORRT = {
    "linear": "x",
    "chw2": "chw2c",
    "chw4": "chw4c",
    "chw16": "chw16c",
    "chw32": "chw32c",
    "hwc": "hwc",
    "hwc8": "hwc8c",
    "hwc16": "hwc16c",
    "cdhw32": "cdhw32c",
    "dhwc": "dhwc",
    "dhwc8": "dhwc8c",
    # The spellings of its guide and of its older enum.
    "nchw": "nchw",
    "nc2hw2": "nchw2c",
    "nc32hw32": "nchw32c",
    "nhwc8": "nhwc8c",
    "nhwc16": "nhwc16c",
    "ndhwc8": "ndhwc8c",
}
_ASCEND = {"nc1hwc0_c04": "nchw4c", "ncl": "ncw"}
_OPENVINO_AXES = {"batch": "n", "channels": "c", "depth": "d", "height": "h", "width": "w"}

# A name's pattern, what its meaning depends on, and the tags that it may mean.
_AMBIGUOUS = [
    (
        r"k?dla_linear",
        "the dtype, because rows are padded to 64 bytes",
        "nchW32w (16-bit types) or nchW64w (8-bit types)",
    ),
    (
        r"k?dla_hwc4",
        "the dtype, the channel count and the device",
        "nhWC8w4c (16-bit types) or nhWC16w4c (8-bit types) for 3 or 4 channels, and nhWc32w or "
        "nhWc64w for 1, on Orin; Xavier has half the block of w",
    ),
    (
        r"([ndhw]*)c1([ndhw]*)c0",
        "the dtype",
        r"\1C\g<2>16c (16-bit types) or \1C\g<2>32c (8-bit types)",
    ),
    (
        r"fractal_nz",
        "the dtype",
        "BA16a16b (16-bit types), BA16a32b (8-bit types) or BA16a8b (32-bit types)",
    ),
    (
        r"fractal_z|fracz",
        "the dtype, the rank and the groups",
        "IhwO16o16i (16-bit types) or IhwO16o32i (8-bit types) for weights with one group, and "
        "AB16b16a or AB16b32a for a matrix",
    ),
    (
        r"fractal_z_3d",
        "the dtype and the groups",
        "dIhwO16o16i (16-bit types) or dIhwO16o32i (8-bit types) for weights with one group",
    ),
    (r"fractal_zz", "the dtype", "AB16a16b (16-bit types) or AB16a32b (8-bit types)"),
    (
        r"nc(4|8|16)hw\1",
        "the runtime, its version and its backend",
        r"nChw\1c or Cnhw\1c, with a wider block on some backends",
    ),
    (
        r"(g?)_?is_os_z?yx_osv16_isv16",
        "clDNN's version, because early ones named these blocks in reverse",
        r"\1IOhw16i16o or \1IOhw16o16i, with d before h for zyx",
    ),
]

# A name's pattern, and why no tag can stand for it.
_INEXPRESSIBLE = [
    (
        r"any",
        "lets the library choose a layout. Pass the tag that it chose, which oneDNN prints under "
        "ONEDNN_VERBOSE=1",
    ),
    (r"undef(ined)?", "marks a tensor that is absent or has no layout yet"),
    (r"blocked|custom", "is a family of layouts, and leaves unknown which. Pass the tag"),
    (
        r"opaque|sparse|wino(grad_\w+|_fmt)?|\w+_packed|cublaslt_blocked",
        "is in a packed or transformed format, which no tag describes",
    ),
    (r"image_2d_\w+|nv12", "is a GPU image, which no tag describes"),
    (r"\w+_s8s8", "has compensation values after the elements, which a layout cannot hold"),
    (r"\w+_swizzled_by_[0-9]+", "permutes the channels within a block, which no tag describes"),
    (r"\w+_y?xsv[0-9]+\w*", "packs the filter's positions in a way that no tag describes"),
    (
        r"fractal_\w+|c1hwncoc0",
        "is an Ascend format that depends on the dtype and the operator, and has no known tag",
    ),
]


class RefusedName(Exception):
    """A known name that gives no one layout. The message is a sentence that lacks its subject."""


def ambiguous(depends_on: str, tags: str) -> RefusedName:
    return RefusedName(f"depends on {depends_on}. It may be {tags}; pass the tag that you mean")


def to_tag(name: str) -> str:
    """The tag that `name` stands for. Text that is no vendor's name comes back unchanged."""
    name = re.sub(r"^<(.+): [0-9]+>$", r"\1", name)  # The repr of a Python enum.
    text = _QUALIFIERS.sub("", name, count=1)
    if text != name and (match := re.fullmatch("gio(d?hw2i8o16i2o)", text)):
        raise ambiguous(
            "whether its letters hold, or oneDNN's header, which gives it the opposite order",
            f"gIO{match[1]} (the letters) or gOI{match[1]} (the header)",
        )
    text = _from_descriptor(text) or text
    for pattern, depends_on, tags in _AMBIGUOUS:
        if match := re.fullmatch(pattern, text):
            raise ambiguous(depends_on, match.expand(tags))
    _require_expressible(text)
    return _from_tensorrt(text) or _from_cldnn(text) or _ASCEND.get(text) or from_axis_list(text)


def from_axis_list(text: str) -> str:
    """Joins OpenVINO's `[n,c,h,w]`. Its `...` becomes benchdnn's `x`."""
    if text.startswith("[") and text.endswith("]"):
        axes = [_OPENVINO_AXES.get(axis, axis) for axis in map(str.strip, text[1:-1].split(","))]
        if all(len(axis) == 1 or axis == "..." for axis in axes):
            text = "".join(axes)
    if re.fullmatch(r"[ncdhw.]*\?[ncdhw.?]*", text):
        raise RefusedName("leaves an axis unnamed. Name every axis, as in '[N,C,H,W]'")
    return text.replace("...", "x")


def from_cldnn_letters(letters: str) -> str | None:
    if set(letters) <= set(_CLDNN_ACTIVATIONS) or set(letters) <= set(_CLDNN_WEIGHTS):
        return letters.translate(_FROM_CLDNN)
    return None


def _require_expressible(text: str) -> None:
    for pattern, reason in _INEXPRESSIBLE:
        if re.fullmatch(pattern, text):
            raise RefusedName(reason)


def _from_descriptor(text: str) -> str | None:
    """Reads oneDNN's verbose `[argument:]dtype:properties:kind:tag[:strides]:flags`."""
    match = re.fullmatch(r"(?:\w+:){1,2}([apo0]*):(\w+):([^:]*)(?::([0-9x*]*))?(?::(f.*))?:*", text)
    if len(re.findall(r":(?:blocked|undef):\S*(?:\s|$)", text)) > 1:
        raise RefusedName("describes several tensors. Pass one descriptor")
    if match is None:
        return None
    properties, kind, tag, strides, flags = match.groups("")
    if kind != "blocked":
        _require_expressible(kind)
        return None
    if strides or tag == "*":
        raise RefusedName("has strides of its own, and a layout has no gaps but its padded blocks")
    if set(properties) & set("o0"):
        raise RefusedName("starts at an offset within a larger buffer, and a layout starts at 0")
    if "p" in properties and tag.isalpha():
        raise RefusedName("is padded without a block, so the amount of padding is unknown")
    if re.match("f0*[1-9]", flags):
        raise RefusedName(
            "has extra flags: compensation values follow its elements, or they are rescaled, and "
            "a layout can say neither. Pass the tag alone for the order of the elements"
        )
    return tag if flags in ("", "f0") else None


def _from_tensorrt(text: str) -> str | None:
    if match := re.fullmatch(r"nc ?/ ?([0-9]+)(d?hw)\1", text):
        return f"nc{match[2]}{match[1]}c"
    return _TENSORRT.get(text.removeprefix("k"))


def _from_cldnn(text: str) -> str | None:
    """Reads the axes, with `s` after a blocked one, then the blocks, then an alignment.

    Blocks are outermost first, as clDNN's kernels index them. Its table of format traits has
    them in reverse for `bs_fs_fsv8_bsv8`, `bs_fs_fsv8_bsv16` and `g_os_is_zyx_isv16_osv16`.
    """
    match = re.fullmatch(
        r"((?:_?(?:[bfgoi]s|[bfgoivuwzyx]))+)((?:_[bfgoi]s[av][0-9]+)*)(?:__?a([bfgoi])([0-9]+))?",
        text,
    )
    if match is None:
        return None
    outer, inner, aligned, multiple = match.groups()
    letters = re.sub("[_s]", "", outer)
    stored = from_cldnn_letters(letters)
    # Without y, an x among the letters of weights is oneDNN's: any number of spatial axes.
    weights = {"o", "i"} <= set(letters) and ("x" in letters) == ("y" in letters)
    if stored is None or not (weights or {"b", "f"} <= set(letters)):
        return None
    blocks = re.findall("([bfgoi])s[av]([0-9]+)", inner)
    sliced = set(re.findall("([bfgoi])s", outer))
    if sliced != {axis for axis, _ in blocks}:
        return None
    if aligned:
        # Padding is a block only on the axis that is stored next to the blocks.
        if aligned != letters[-1] or aligned in sliced:
            raise RefusedName("pads an axis without blocking it, which no tag describes")
        blocks.insert(0, (aligned, multiple))
    return stored + "".join(size + axis.translate(_FROM_CLDNN) for axis, size in blocks)
