import csv
from dataclasses import replace

import pytest

from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import find_chip

PLATFORM = """\
# A part that the table lacks
[version]
SoC_version=Ascend910B9
Short_SoC_version=Ascend910B
NpuArch=2201
[SoCInfo]
cube_core_cnt=16
cube_core_cnt=99
vector_core_cnt=32
l2_size=100663296
[AICoreSpec]
cube_freq=
cube_freq=1700
ub_size=131072
l1_size=524288
l0_a_size=65536
l0_b_size=65536
l0_c_size=131072
[AICoreMemoryRates]
ddr_rate=32
"""


def test_every_published_part_has_its_published_figures():
    with shared("spec/socs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["family"] != "310P"]
    assert len(rows) == 48
    for row in rows:
        chip = find_chip(row["soc"])
        for figure in ("cube_cores", "vector_cores", "clock_mhz", "ub_bytes", "l2_bytes"):
            assert getattr(chip, figure) == int(row[figure])
        assert (chip.l0c_bytes, chip.npu_arch) == (int(row["l0c_bytes"]), int(row["npu_arch"]))
        assert chip.gm_to_ub_bytes_per_cycle == int(row["gm_to_ub_bpc"])
        assert not row["gm_tbps"] or chip.hbm_tbps == float(row["gm_tbps"])


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("910b4", "Ascend910B4"),
        ("ASCEND910B4-1", "Ascend910B4-1"),
        ("ascend910b", "Ascend910B2"),
        ("Atlas 800I A2", "Ascend910B2"),
        ("910C", "Ascend910_9382"),
        ("ascend910_95", "Ascend950PR_9579"),
        ("950dt_95a1", "Ascend950DT_95A1"),
    ],
)
def test_names_as_people_type_them(typed, name):
    assert find_chip(typed).name == name


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ("910B5", "did you mean 910B"),
        ("Ascend310P3", "310-series"),
        ("Atlas 300I Duo", "310-series"),
        ("910A", "first-generation"),
        ("Ascend910", "npu-smi info -t board"),
        ("910B4,clock=1650", "did you mean clock_mhz"),
        ("910B4,hbm_tbps=nan", "give a number"),
        ("absent.ini", "absent.ini: cannot be read"),
    ],
)
def test_refusals_say_why(typed, told):
    with pytest.raises(InputError, match=told):
        find_chip(typed)


def test_disputed_figures_can_be_overridden():
    expected = replace(find_chip("910B4"), clock_mhz=1650.0, hbm_tbps=1.25)
    assert find_chip("910B4,clock_mhz=1650, hbm_tbps=1.25") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_platform_file_gives_sizes_and_its_family_gives_rates(tmp_path, encoding):
    path = tmp_path / "own.ini"
    path.write_text(PLATFORM, encoding, newline="\r\n")
    chip = find_chip(str(path))
    assert (chip.name, chip.cube_cores, chip.clock_mhz) == ("Ascend910B9", 16, 1700)
    assert (chip.ub_bytes, chip.hbm_tbps) == (131072, find_chip("A2").hbm_tbps)


def test_a_bad_platform_figure_names_its_line(tmp_path):
    path = tmp_path / "own.ini"
    path.write_text(PLATFORM.replace("ub_size=131072", "ub_size=192K"))
    with pytest.raises(InputError, match=r"own\.ini, line 14: ub_size cannot be '192K'"):
        find_chip(str(path))


def test_the_vendors_platform_files():
    for name in ("Ascend910B1", "Ascend950PR_9589"):
        assert find_chip(str(shared(f"data/platform/{name}.ini"))) == find_chip(name)
    with pytest.raises(InputError, match="cannot model Ascend310P3"):
        find_chip(str(shared("data/platform/Ascend310P3.ini")))


@pytest.mark.parametrize(
    "edit", ['{}="{}"', "{}='{}'", "{}={} # lab", "{} = {}; lab", '  {}="{}"#lab', "{}={}\n{}=1"]
)
def test_quotes_comments_and_later_keys_change_nothing(tmp_path, edit):
    def edited(line):
        key, _, value = line.partition("=")
        return edit.format(key, value, key) if value else f"{line} # counts"

    plain, changed = tmp_path / "plain.ini", tmp_path / "changed.ini"
    plain.write_text(PLATFORM.replace("910B9", "910B4"))
    changed.write_text("\n".join(map(edited, plain.read_text().splitlines())))
    assert find_chip(str(changed)) == find_chip(str(plain))
    assert find_chip(str(changed)).hbm_tbps == find_chip("910B4").hbm_tbps


def test_a_file_with_no_section_names_its_line(tmp_path):
    (tmp_path / "own.ini").write_text("# by hand\ncube_core_cnt=24\n")
    with pytest.raises(InputError, match=r"own\.ini, line 2: .*\[section\]"):
        find_chip(str(tmp_path / "own.ini"))
