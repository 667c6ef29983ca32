"""The baseline, the kernel's limits, and pinned tilings."""

from dataclasses import replace

import pytest

from support.template_contract import make_template
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.attention.forward import GroupedTemplate, LatentTemplate
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.registry import parse_op, template_for
from tilefwk.kinds.target import Target

GQA = {"kind": "attention", "q_heads": 32, "kv_heads": 8, "head_dim": 128}
GQA |= {"q_lens": 1, "kv_lens": 20_000}
MLA = GQA | {"q_heads": 128, "kv_heads": 1, "head_dim": 576}


@pytest.mark.parametrize(
    ("fields", "tiles"),
    [
        (GQA, (32, 8192)),
        (GQA | {"kv_heads": 4}, (64, 4096)),
        (GQA | {"kv_heads": 2}, (128, 2048)),
        (GQA | {"sparse_mode": 3}, (256, 1024)),
        (GQA | {"q_lens": 17}, (512, 512)),
        (GQA | {"layout": "NTD"}, (512, 512)),
        (GQA | {"page_size": 48}, (32, 8160)),
        (GQA | {"kv_lens": 1000}, (256, 1000)),
        (GQA | {"kv_lens": 1000, "page_size": 128}, (256, 1024)),
        (MLA, (256, 512)),
        (MLA | {"batch": 8, "q_lens": 3}, (128, 512)),
        (MLA | {"q_lens": 3, "kv_lens": [900] * 7 + [901]}, (256, 512)),
    ],
)
def test_the_default_is_the_vendors_rule(fields, tiles):
    template = make_template(fields)
    assert template.baseline == "vendor"
    assert template.describe(template.default_tiling()) == {
        "m_base_size": tiles[0],
        "s2_base_size": tiles[1],
        "cores": 24,
        "policy": "vendor",
        "fd_slice": 8,
    }


@pytest.mark.parametrize(
    ("fields", "soc", "baseline"),
    [
        (GQA | {"layout": "TND"}, "910B2", "vendor"),
        (GQA | {"layout": "TND", "prefix": 64}, "910B2", "vendor"),
        (MLA | {"layout": "TND"}, "910B2", "vendor"),
        (GQA | {"training": True}, "910B2", "stand-in"),
        (GQA | {"backward": True}, "910B2", "stand-in"),
        (GQA, "Ascend950PR_9579", "stand-in"),
    ],
)
def test_kernels_without_a_published_rule_get_a_stand_in(fields, soc, baseline):
    assert make_template(fields, soc).baseline == baseline


@pytest.mark.parametrize("change", [{"q_heads": 96}, {"prefix": 8}, {"sparse_mode": 2}])
def test_what_the_mla_kernel_declines_goes_to_gqa(change):
    assert isinstance(make_template(MLA), LatentTemplate)
    assert isinstance(make_template(MLA | change), GroupedTemplate)


@pytest.mark.parametrize(
    ("fields", "pin", "constraint"),
    [
        (GQA, {"m_base_size": 528, "s2_base_size": 128}, "softmax_state"),
        (MLA, {"m_base_size": 272}, "softmax_state"),
        (GQA, {"m_base_size": 129, "s2_base_size": 1025}, "score_row"),
        (MLA, {"m_base_size": 16, "s2_base_size": 2048}, "score_row"),
        (GQA, {"m_base_size": 64, "s2_base_size": 8192}, "block_scores"),
        (GQA | {"sparse_mode": 4}, {"s2_base_size": 2048}, "mask_width"),
        (GQA | {"page_size": 128}, {"s2_base_size": 200}, "whole_pages"),
        (GQA, {"fd_slice": 9}, "fd_slice"),
        (GQA, {"cores": 25}, "cores"),
        (GQA, {"m_base_size": 0}, "positive"),
    ],
)
def test_an_illegal_pin_names_its_constraint(fields, pin, constraint):
    with pytest.raises(InputError, match=rf"\({constraint}:.*nearest legal"):
        pinned_tiling(make_template(fields), pin)


def test_a_partial_pin_is_completed_legally():
    assert pinned_tiling(make_template(GQA), {"m_base_size": 256})[:2] == (256, 1024)
    assert pinned_tiling(make_template(GQA | {"q_lens": 99}), {"s2_base_size": 4096})[0] == 64


def test_the_merge_limit_binds_on_a_chip_with_25_cores_but_not_its_default():
    chip = replace(find_chip("910B2"), cube_cores=25, vector_cores=50)
    op = parse_op(GQA | {"q_heads": 8, "kv_heads": 1, "kv_lens": 12_800, "layout": "NTD"})
    template = template_for(op, Target(chip))
    assert template.violations(template.default_tiling()) == []
    (violation,) = template.violations((512, 512, 25, 0, 8))
    assert violation.constraint == "fd_parts"


def test_a_950_may_cut_a_row_among_all_its_cores():
    fields = GQA | {"q_heads": 8, "kv_heads": 1, "kv_lens": 36 * 512}
    template = make_template(fields, "Ascend950PR_9599")
    assert template.violations((512, 512, 36, 0, 8)) == []
    assert template.launch((512, 512, 36, 0, 8)).block_dim == 36
