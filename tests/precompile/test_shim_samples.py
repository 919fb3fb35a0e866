"""From shapes and keywords to the samples that a shim plans. Nothing here needs Triton."""

import math

import pytest
from shim_modules import family_of

from kgen.runtime.planner.problems import _rounded
from kgen.runtime.precompile.flags import _checked_flags
from kgen.runtime.precompile.sampling import _all_samples
from kgen.runtime.precompile.shapes import _parse_shape, _sampled_sizes

LOSS = "linear_cross_entropy_bf16"


def samples(name, shape, own_flags=None, **flags):
    family = family_of(name).with_flags(**own_flags or {})
    return _all_samples(family, _checked_flags(family.facts, **flags), [shape], [])


@pytest.mark.parametrize("shape", ["1-64,8,16", " 1-64 , 8,16-16", (range(1, 65), 8, "16")])
def test_a_range_includes_both_ends(shape):
    assert _parse_shape(shape, "MNK") == {"M": range(1, 65), "N": range(8, 9), "K": range(16, 17)}


@pytest.mark.parametrize(
    "shape",
    [
        *("8,8", "8,8,8,8", "0,8,8", "9-8,8,8", "-8,8,8", "8x8x8", "1-,8,8", ""),
        *(8, (8.0, 8, 8), (range(8, 0, -1), 8, 8), (range(8), 8, 8)),
    ],
    ids=str,
)
def test_a_bad_shape_is_refused_with_the_rule(shape):
    with pytest.raises(ValueError, match="give M,N,K, each a size from 1 up or a rising range"):
        _parse_shape(shape, "MNK")


@pytest.mark.parametrize("shape", [f"1-{10**30},8,8", f"{2**31 - 1},1,1", f"{2**20 + 1},{2**20},8"])
def test_a_shape_that_no_gpu_holds_is_refused(shape):
    with pytest.raises(ValueError, match="too large"):
        _parse_shape(shape, "MNK")


def test_only_a_products_tensors_must_fit_and_not_all_its_terms():
    assert _parse_shape((2**20, 2**20, 2**20), "MNK")["K"] == range(2**20, 2**20 + 1)


@pytest.mark.parametrize(
    "sizes", [range(1, 2), range(1, 20000), range(16, 9000, 16), range(3, 9000, 37)], ids=str
)
@pytest.mark.parametrize(
    ("axis", "axes", "rounded"),
    [
        ("M", "MNK", _rounded),
        ("B", "BMNK", lambda size: _rounded(size, 1)),
        ("N", "MN", lambda size: math.ceil(math.log2(size))),
    ],
    ids=["rows", "batch", "elementwise"],
)
def test_the_samples_are_the_ends_of_each_kind_of_size(sizes, axis, axes, rounded):
    kinds = {}
    for size in sizes:
        kinds.setdefault((rounded(size), size == 1, math.gcd(size, 16)), []).append(size)
    ends = {end for alike in kinds.values() for end in (alike[0], alike[-1])}
    assert _sampled_sizes(sizes, axis, axes) == sorted(ends)


def test_a_module_for_any_dtype_and_bias_gets_them_all_unless_some_are_chosen():
    def kinds(**flags):
        return [(x.layout, x.dtype, x.bias_form) for x in samples("baddbmm", "2,8,8,8", **flags)]

    assert len(set(kinds())) == 9
    assert kinds(layout=["NT", "TT"], dtype="fp16", bias="row") == [
        ("NT", "fp16", "row"),
        ("TT", "fp16", "row"),
    ]


@pytest.mark.parametrize(
    ("name", "dtype", "smoothing", "bytes_for_a_term"),
    [
        (LOSS, None, True, 2),
        ("capped_loss", "bf16", False, 2),
        ("capped_loss", "bf16", True, 4),
        ("capped_loss", "fp32", True, 14),
    ],
)
def test_a_loss_adds_one_whole_chunk_with_each_last_one(name, dtype, smoothing, bytes_for_a_term):
    own = {"max_scratch": 128 * 64 * bytes_for_a_term, "label_smoothing": smoothing}
    found = samples(name, "1283-1284,64,64", own, dtype=dtype)
    assert [each.sizes["M"] for each in found] == [1283, 1284, 128 + 3, 128 + 4]


def test_the_shapes_that_a_loss_adds_count_towards_the_limit():
    shape = "4000-4100,1-3000,64"
    assert len(samples("linear_bf16", shape)) < 100_000
    with pytest.raises(ValueError, match="limit of 100,000"):
        samples(LOSS, shape, {"max_scratch": 2**20})


@pytest.mark.parametrize(
    ("name", "own_flags", "message"),
    [
        ("experts_bf16", {}, "top must be"),
        ("experts_bf16", {"top": "2"}, "top must be"),
        (LOSS, {"max_scratch": 1e9}, "max_scratch must be an int"),
        ("linear_int4_bf16", {"scales": [32, 16]}, "scales takes 128, 64, 32, row"),
        ("linear_int4_bf16", {"half_scales": True}, "half_scales does not apply to linear_int4"),
        ("linear_lora_bf16", {}, "rank must be"),
        ("linear_int4_lora_bf16", {"rank": 8, "scales": "block"}, "scales takes"),
    ],
)
def test_a_wrong_keyword_of_a_family_is_refused(name, own_flags, message):
    shape = [8] * len(family_of(name).facts.axes)
    with pytest.raises(ValueError, match=message):
        samples(name, shape, own_flags)
