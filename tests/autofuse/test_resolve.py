from dataclasses import asdict

import numpy as np
import pytest

from support.reference import ROOT
from tilefwk.autofuse import SETTINGS, AutoFuseConfig, resolve_config
from tilefwk.base.errors import InputError

FLAGS, DFX = "AUTOFUSE_FLAGS", "AUTOFUSE_DFX_FLAGS"
TRADE = {"att_enable_multicore_ub_tradeoff": True}


def test_options_beat_the_environment_which_beats_the_defaults(caplog):
    environ = {
        FLAGS: "--enable_autofuse=true;--max_fusion_size=8",
        DFX: "--att_ub_threshold=30;--att_corenum_threshold=70",
    }
    config = resolve_config({**TRADE, "att_ub_threshold": np.int64(50)}, environ)
    assert config == AutoFuseConfig(
        **TRADE,
        att_ub_threshold=50,
        att_corenum_threshold=70,
        max_fusion_size=8,
        max_fused_loop_ops=8,
    )
    assert not caplog.messages


def test_every_field_can_be_given_as_text():
    as_text = {key: str(value) for key, value in asdict(AutoFuseConfig()).items()}
    assert resolve_config(as_text, {}) == AutoFuseConfig()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("att_ub_treshold", 5, "did you mean att_ub_threshold"),
        ("att_ub_threshold", 101, "from 0 to 100"),
        ("att_ub_threshold", 0.2, "whole number"),
        ("att_ub_threshold", True, "whole number"),
        pytest.param("att_ub_threshold", 10**5000, "too large", id="huge"),
        ("max_iter_num", "0", "from 1 to 2000"),
        ("max_iter_num", 2001, "from 1 to 2000"),
        ("max_fused_loop_loads", 0, "from 1 to"),
        ("max_proximity", -1, "from 0 to"),
        ("att_profiling", "maybe", "true or false"),
        ("autofuse_pgo_algo", "prune", "did you mean pruning"),
        ("force_tiling_case", "0_X", "force_tiling_case: '0_X' is not a tiling case"),
        ("force_template_op_name", None, "give text"),
    ],
)
def test_a_bad_option_is_refused_with_its_fix(key, value, message):
    with pytest.raises(InputError, match=message):
        resolve_config({key: value}, {})


def test_a_bad_case_in_the_environment_fails_as_compilation_would():
    environ = {DFX: "--force_tiling_case=g0_a"}
    with pytest.raises(InputError, match=f"{DFX}, force_tiling_case"):
        resolve_config({}, environ)
    assert resolve_config({"force_tiling_case": 1}, environ).force_tiling_case == "1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"autofuse_pgo_step_max": 32}, "needs autofuse_pgo_algo=pruning"),
        ({"autofuse_pgo_step_max": 7, "autofuse_pgo_algo": "pruning"}, "pruning uses 16"),
        ({"att_ub_threshold": 30}, "needs att_enable_multicore_ub_tradeoff"),
        ({"att_corenum_threshold": 30}, "needs att_enable_multicore_ub_tradeoff"),
        ({"max_iter_num": 10}, "needs autofuse_att_algorithm=HighPerf"),
        ({"att_accuracy_level": 0, "autofuse_att_algorithm": "Golden"}, "Golden ignores it"),
        ({**TRADE, "autofuse_att_algorithm": "HighPerf"}, "HighPerf ignores it"),
        ({"force_template_op_name": "add"}, "needs force_tiling_case"),
        ({"autofuse_enable_pgo": False}, "always runs PGO"),
        ({"disable_lifting": True}, "does not model"),
    ],
)
def test_a_setting_that_does_not_apply_gets_a_warning(options, message, caplog):
    resolve_config(options, {})
    (logged,) = caplog.messages
    assert message in logged


def test_mistakes_in_the_environment_are_logged(caplog):
    resolve_config({}, {FLAGS: "--att_profiling=true", DFX: "--debug_dir=dump"})
    assert f"{DFX}='--att_profiling=true;--debug_dir=dump'" in caplog.messages[0]
    assert "debug_dir has no effect" in caplog.messages[1]


def test_the_manual_lists_every_setting():
    page = (ROOT / "docs" / "flags.md").read_text()
    assert [key for key in SETTINGS if f"`{key}`" not in page] == []
