import re
from dataclasses import astuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.profiles import TITLES, csv_text, row, step
from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.workload import load, write_workload

SHAPE_TITLES = ("Input Shapes", "Output Shapes")


@pytest.fixture
def read(tmp_path):
    def read(content, soc="910B2", encoding="utf-8", name="kernel_details.csv", **options):
        content = csv_text(content) if isinstance(content, list) else content
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return load(path, soc, **options)

    return read


def result(workload):
    return workload.ops, workload.skipped, workload.profile


def accounted_us(workload):
    tuned_us = sum(op.count * op.measured_us for op in workload.ops)
    return tuned_us + sum(entry.measured_us for entry in workload.skipped)


def changed(rows, change, titles=TITLES):
    return [each | {title: change(each[title]) for title in titles} for each in rows]


def decimal_commas(rows):
    return changed(rows, lambda cell: re.sub(r"^(\d+)\.(\d+)$", r"\1,\2", cell))


def test_equal_rows_merge_in_the_order_first_seen(read):
    workload = read(step())
    assert [(op.label.split()[0], op.count, op.measured_us) for op in workload.ops] == [
        ("MatMul", 1, 1200.25),
        ("Add", 2, 40.0),
        ("Sigmoid", 1, 100.125),
    ]
    assert workload.places == ("line 2", "line 3", "line 6")
    assert [(entry.op, entry.measured_us) for entry in workload.skipped] == [
        ("hcom_allReduce_", 120.0),
        ("Conv2D", 20.125),
    ]
    assert accounted_us(workload) == workload.profile.total_us == 1520.5
    assert workload.profile.ai_core_us == 1400.5


def test_different_rows_of_the_same_op_merge(read):
    first = step()[0]
    (op,) = read([first, first | {"Type": "MatMul", "Duration(us)": "1400.25"}]).ops
    assert (op.count, op.measured_us) == (2, 1300.25)


def test_a_product_that_two_operators_run_is_two_ops(read):
    first = step()[0]
    ops = read([first, first | {"Type": "MatMulV3"}]).ops
    assert [op.operator for op in ops] == ["MatMulV2", "MatMulV3"]


def test_wall_clock_time_keeps_digits_that_a_double_would_lose(read):
    assert astuple(read(step()[::-1]).profile.wall_clock) == pytest.approx(
        (1400.5, 100, 100), abs=1e-6
    )


def test_counters_above_the_duration_are_distrusted(read):
    add, sigmoid = step()[1], step()[4]
    wrong = {"aiv_mte2_time(us)": "26425"}
    trusted, unknown = read([add, add | wrong, sigmoid | wrong]).profile.busiest_pipes
    assert (trusted.name, trusted.share, unknown) == ("aiv_vec", 0.5, None)


def test_without_a_chip_the_error_suggests_some(read):
    with pytest.raises(InputError, match="24 cube cores at 1800 MHz, which suggests --soc 910B2"):
        read(step(), soc=None)


@pytest.mark.parametrize(
    ("soc", "warns"),
    [("910B2", False), ("910B3", True), ("910B1", True), ("910B1,clock_mhz=1800", False)],
)
def test_a_chip_that_contradicts_the_rows_gets_a_warning(read, caplog, soc, warns):
    read(step(), soc=soc)
    assert ("24 cube cores at 1800 MHz" in caplog.text) == warns


def retitled(change):
    return csv_text(step(), titles=[change(title) for title in TITLES])


SAVED_AGAIN = {
    "crlf": csv_text(step()).replace("\n", "\r\n"),
    "semicolons": csv_text(step(), ";"),
    "tabs": csv_text(step(), "\t"),
    "decimal commas": csv_text(decimal_commas(step()), ";"),
    "commas in some columns": csv_text(
        changed(step(), lambda cell: cell.replace(".", ","), ["Duration(us)", "Wait Time(us)"]), ";"
    ).replace("1200,250", "1 200,250"),
    "quoted decimal commas": csv_text(decimal_commas(step())),
    "thousands": csv_text(step()).replace("1200.250", '"1,200.250"'),
    "title": "sep=,\nStep 13: 性能数据,,\n\n" + csv_text(step()),
    "blank rows": csv_text(step()).replace("\n", "\n\n" + "," * 20 + "\n"),
    "empty columns": csv_text(step()).replace("\n", ",,\n"),
    "upper case": retitled(str.upper),
    "spacing": retitled(lambda title: f" {title.replace('(us)', ' (µs)').replace('_', ' ')} "),
    "column order": csv_text([dict(reversed(each.items())) for each in step()]),
    "quoted once": csv_text(changed(step(), lambda cell: cell.strip('"'))),
    "joined files": csv_text(step()[:2]) + csv_text(step()[2:]),
    "op_summary": retitled(
        lambda title: {
            "Type": "OP Type",
            "Accelerator Core": "Task Type",
            "Duration(us)": "Task Duration(us)",
            "Block Dim": "Block Num",
        }.get(title, title)
    ),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_a_file_saved_again_gives_the_same_result(read, form):
    assert result(read(SAVED_AGAIN[form])) == result(read(step()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "gbk"])
def test_the_encoding_changes_nothing(read, encoding):
    mark = "\ufeff" if encoding.endswith("-le") else ""
    assert result(read(mark + SAVED_AGAIN["title"], encoding=encoding)) == result(read(step()))


@pytest.mark.parametrize("rounded", ["{:.5E}".format, lambda value: f"{round(value, -1):.0f}"])
def test_rounded_start_times_cost_only_the_wall_clock_split(read, rounded):
    workload = read(changed(step(), lambda cell: rounded(float(cell)), ["Start Time(us)"]))
    assert workload.ops == read(step()).ops
    assert workload.profile.wall_clock is None
    assert "spreadsheet" in workload.profile.wall_clock_note


@pytest.mark.parametrize("destroyed", ["40,961,024", "4096.1024", "4.10E+07"])
def test_shapes_that_a_spreadsheet_took_for_numbers_are_not_guessed(read, destroyed):
    def sigmoid(shape):
        return step()[4] | dict.fromkeys(SHAPE_TITLES, shape)

    workload = read([sigmoid(destroyed), sigmoid("8,192,512"), step()[1]])
    assert [op.op for op in workload.ops] == ["Add"]
    assert ["spreadsheet" in entry.reason for entry in workload.skipped] == [True, True]


def test_a_comma_that_may_mean_two_things_is_an_error(read):
    titles = ["Type", "Input Shapes", "Input Data Types"]
    rows = [{title: step()[1][title] for title in titles} | {"Duration(us)": "1,234"}]
    with pytest.raises(InputError, match="line 2: the comma in the duration '1,234'"):
        read(rows)


@pytest.mark.parametrize("padding", ["", ","])
def test_a_short_row_is_named_and_the_rest_is_used(read, caplog, padding):
    lines = csv_text(step()).splitlines()
    lines[2] = lines[2].replace("30.250,", "", 1) + padding
    workload = read("\n".join(lines))
    assert workload.skipped[-1].reason == "line 3 has fewer fields than the header"
    assert "line 3" in caplog.text
    assert accounted_us(workload) == 1520.5 - 30.25


@pytest.mark.parametrize("duration", ["N/A", "nan", "inf", "-3", "1e400", "12 us"])
def test_a_row_without_a_usable_duration_is_named(read, duration):
    workload = read([*step(), step()[1] | {"Duration(us)": duration}])
    assert workload.skipped[-1].reason.startswith("line 8 has no duration")
    assert workload.profile.total_us == 1520.5


def test_a_row_of_totals_is_not_counted_twice(read):
    total = dict.fromkeys(TITLES, "") | {"Name": "Total", "Duration(us)": "1520.5"}
    assert read([*step(), total]).profile.total_us == 1520.5


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Name,Type,Start Time(us),Duration(us),Block Dim\na,N/A,1,2,0\n", "record_shapes=True"),
        (csv_text(step()).replace("Duration(us)", "Duration(ms)"), "in microseconds"),
        (csv_text(step()).replace("Wait Time", "Duration"), "repeated"),
        (csv_text(step()).replace(",300.062,", ',"300.062,'), "line 2: a quote"),
        (csv_text(step(), ";").replace("1200.250", "1.200.250"), "line 2: a spreadsheet took"),
        (",".join(TITLES), "no rows"),
    ],
)
def test_an_unusable_profile_gets_the_cause(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def paged_attention():
    shapes = "2,32,128;900,128,1024;900,128,1024;;;2;2" + ";" * 8 + "2,64"
    dtypes = ";".join(["DT_BF16"] * 3 + ["UNDEFINED"] * 2 + ["INT64"] * 2 + [""] * 7 + ["INT32"])
    launch = row("FusedInferAttentionScore", shapes, "2,32,128", 0, 50.0, "MIX_AIC")
    return launch | {"Input Data Types": dtypes}


@pytest.mark.parametrize("kv_lens", [[950, 4096], "950, 4096"])
def test_paged_attention_takes_its_lengths_from_the_option(read, kv_lens):
    assert "--kv-lens" in read([paged_attention()]).skipped[0].reason
    assert read([paged_attention()], kv_lens=kv_lens).ops[0].kv_lens == (950, 4096)


def test_lengths_that_are_bad_or_unused_are_reported(read, caplog):
    with pytest.raises(InputError, match="--kv-lens: '4,096'"):
        read(step(), kv_lens="4,096")
    read(step(), kv_lens=[4096])
    assert "--kv-lens has no effect" in caplog.text


def test_msmodeling_gives_the_type_by_file_name_and_lengths_by_column(read):
    cells = {title: cell for title, cell in paged_attention().items() if "put " in title}
    cells |= {"Profiling Average Duration(us)": "", "MicroBench Duration(us)": "58.5"}
    cells |= {"Runtime actual_seq_lengths_kv_values": "7,300"}
    (op,) = read([cells], name="old_FusedInferAttentionScore (1).csv").ops
    assert (op.kv_lens, op.measured_us) == ((7, 300), 58.5)


def test_the_output_folder_is_an_input(read, tmp_path):
    with pytest.raises(InputError, match="holds no kernel_details"):
        load(tmp_path, "910B2")
    for rank in "01":
        (tmp_path / f"rank{rank}" / "ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
        workload = read(step(), name=f"rank{rank}/ASCEND_PROFILER_OUTPUT/kernel_details.csv")
    read(step()[:1], name="rank1/op_summary_1.csv")
    assert load(tmp_path / "rank1", "910B2") == workload
    assert [each.rank for each in load(tmp_path, "910B2").profile.ranks] == [0, 1]


@pytest.mark.parametrize(
    ("name", "total_us"),
    [
        *[("p01", 651_464.360), ("p02", 396_807.040), ("p03", 10_061.159), ("p04", 37_369.124)],
        *[("p05", 114_865.613), ("p06", 80_749.400), ("p08", 174.320), ("p09", 7.840)],
        ("p10", 2_571.000),
    ],
)
def test_real_profiles_add_up_and_are_written_without_loss(tmp_path, name, total_us):
    workload = load(next(shared("data/profiles").glob(f"{name}_*.csv")), "910B4")
    assert accounted_us(workload) == pytest.approx(total_us, abs=0.001)
    write_workload(workload, tmp_path / "workload.yaml")
    copy = load(tmp_path / "workload.yaml")
    assert (copy.chip, copy.ops, copy.skipped) == (workload.chip, workload.ops, workload.skipped)


CELLS = st.text('0123456789,;.-+eE"\t\n /NA', max_size=12) | st.sampled_from(
    ["0", "1e-320", "9" * 5000, "1e17", "0e999999999", "٣", "1_0", "\0", "INT4", "FRACTAL_NZ"]
)


def assert_read_or_refused(read, content):
    try:
        workload = read(content)
    except InputError as error:
        assert error.file and error.fix
    else:
        assert accounted_us(workload) == pytest.approx(workload.profile.total_us, abs=1e-5)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(TITLES), CELLS), max_size=4))
@example([(0, "Start Time(us)", "0e999999999")])
@example([(0, "aicore_time(us)", "1e-320")])
def test_any_cell_is_read_or_refused(read, changes):
    rows = step()
    for index, title, cell in changes:
        rows[index][title] = cell
    assert_read_or_refused(read, rows)


@settings(max_examples=150)
@given(st.integers(0, 1600), st.integers(0, 50), st.binary(max_size=4) | CELLS.map(str.encode))
def test_any_damage_is_read_or_refused(read, position, cut, junk):
    data = csv_text(step()).encode()
    assert_read_or_refused(read, data[:position] + junk + data[position + cut :])
