"""Never worse than Triton's own tuner: evidence, disagreement, keys, memory and graph capture."""

import logging
import threading
from types import SimpleNamespace

import pytest

import tilefwk
from support import triton_kernels as kernels
from support.triton_kernels import (
    Timer,
    best,
    blocks,
    by_rows,
    ragged_sum,
    stored_count,
    tl,
    torch,
    triton,
    tuned,
)
from tilefwk.integrations.triton import judging
from tilefwk.integrations.triton.buffers import Copies, only_bits
from tilefwk.integrations.triton.dataflow import dataflow_of


def smallest_wins(kernel, *sizes, key=(), **options):
    return tuned(kernel, *sizes, key=key, timer=Timer(float), **options)


def sum_of(tuner, x, length=64):
    tuner[(2,)](x, torch.full((2,), length), out := torch.empty(2), COLS=64)
    return out


def warnings_of(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize("sizes", [(64, 16), (16, 64)])
@pytest.mark.parametrize(("value", "length"), [(0.0, 64), (float("nan"), 64), (1.0, 0)])
def test_a_warm_up_settles_nothing(sizes, value, length):
    warmed = smallest_wins(ragged_sum, *sizes)
    sum_of(warmed, torch.full((2, 64), value), length)
    assert (best(warmed), warmed.timer.timed, stored_count()) == (64, [], 0)
    for tuner in (warmed, smallest_wins(ragged_sum, *sizes)):
        assert sum_of(tuner, torch.ones(2, 64)).tolist() == [64, 64]
    assert stored_count() == 1


def test_a_check_that_passes_on_zeros_is_no_evidence_either():
    def check(given):
        return torch.allclose(given["out"], given["x"].sum(1))

    sum_of(tuner := smallest_wins(ragged_sum, 64, 16, check=check), torch.zeros(2, 64))
    assert stored_count() == 0
    assert sum_of(tuner, torch.ones(2, 64)).tolist() == [64, 64]


def test_a_key_that_stays_in_doubt_costs_little_and_warns_once(monkeypatch, caplog):
    looks, look = [], judging.doubt_about_inputs
    monkeypatch.setattr(judging, "doubt_about_inputs", lambda *a: looks.append(1) or look(*a))
    tuner = smallest_wins(ragged_sum, 64, 16)
    for _ in range(70):
        sum_of(tuner, torch.zeros(2, 64))
    assert (len(tuner.timer.launched), len(looks), len(warnings_of(caplog))) == (72, 18, 1)


def fill_lengths(given):
    given["lens"].fill_(16)


@pytest.mark.parametrize("inputs", [lambda _: {"lens": torch.tensor([9, 16])}, fill_lengths])
@torch.inference_mode()
def test_inputs_settle_a_warm_up(inputs):
    tuner = smallest_wins(ragged_sum, 64, 16, inputs=inputs)
    assert sum_of(tuner, torch.zeros(2, 64), 3).tolist() == [0, 0]
    assert (best(tuner), stored_count()) == (16, 1)


@triton.jit
def biased_max(x, bias, lens, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out, tl.max(tl.load(x + at, mask=at < tl.load(lens), other=0.0), 0) + tl.load(bias))


@pytest.mark.parametrize(
    ("x", "bias", "length", "winner", "stored"),
    [
        (torch.ones(64), 1.0, 64, 64, 1),  # equal values would hide the short block
        (torch.zeros(64), 1.0, 64, 64, 0),  # and so would the bias
        (torch.arange(64.0), 0.0, 2, 2, 1),  # a bias of zero is no warm-up
    ],
)
def test_only_telling_values_count(x, bias, length, winner, stored):
    tuner = smallest_wins(biased_max, 64, 2, 32)
    tuner[(1,)](x, torch.tensor([bias]), torch.tensor([length]), torch.empty(1))
    assert (best(tuner), stored_count()) == (winner, stored)


@triton.jit
def block_sums(x, parts, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(parts + tl.program_id(0), tl.sum(tl.load(x + at, mask=at < n, other=0.0), 0))


def test_partial_sums_get_the_config_that_writes_most_until_a_check_settles_it(caplog):
    def total(tuner, n):
        x, parts = torch.rand(n), torch.zeros(4)
        tuner[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, parts, n)
        torch.testing.assert_close(parts.sum(), x.sum())
        return best(tuner)

    tuner = tuned(block_sums, 64, 128, 32, key=["n"])
    assert [total(tuner, 64), total(tuner, 128)] == [32, 32]
    (warning,) = warnings_of(caplog)
    assert "`check` would settle it" in warning

    def check(given):
        return torch.allclose(given["parts"].sum(), given["x"].sum())

    for timed in (True, False):
        checked = tuned(block_sums, 64, 128, 32, key=["n"], check=check)
        assert (total(checked, 128), bool(checked.timer.timed)) == (128, timed)


@triton.jit
def fixed_grid_sum(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, mask=at < n, other=0.0), 0))


@pytest.mark.parametrize(("sizes", "winner"), [((8, 32, 64), 32), ((32, 8, 16), 32)])
def test_where_all_write_alike_a_majority_decides_and_else_the_first(sizes, winner):
    x, total = torch.rand(64), torch.zeros(128)  # an accumulator's zeros are no warm-up
    (tuner := smallest_wins(fixed_grid_sum, *sizes))[(2,)](x, total, 64)
    assert (best(tuner), torch.allclose(total[0], x.sum()), stored_count()) == (winner, True, 1)


def test_a_short_block_that_agrees_by_luck_is_out():
    @triton.jit
    def row_sum(x, out, cols, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(out, tl.sum(tl.load(x + at, mask=at < cols, other=0.0), 0))

    padded = torch.cat([torch.rand(16), torch.zeros(48)])
    (tuner := smallest_wins(row_sum, 64, 16))[(1,)](padded, torch.empty(1), 64)
    assert best(tuner) == 64


@triton.jit
def shift(x, out, WRONG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(out + at, (tl.load(x + at) + tl.where(at < WRONG, BLOCK, 0)).to(out.dtype.element_ty))


@pytest.mark.parametrize(
    ("dtype", "wrong", "other", "is_rounding"),
    [
        (torch.int8, 2, 2, True),
        (torch.int8, 2, 3, False),
        (torch.int8, 99, 2, False),
        (torch.int32, 2, 2, False),
    ],
)
def test_only_a_few_quantised_values_may_differ_and_only_by_one(dtype, wrong, other, is_rounding):
    tuner = tuned(shift, 1, other, key=[])
    tuner[(1,)](torch.arange(256.0) % 50, torch.empty(256, dtype=dtype), wrong)
    assert best(tuner) == (other if is_rounding else 1)


@triton.jit
def constant_width(x, out, COLS: tl.constexpr, BLOCK: tl.constexpr):
    kernels.double(x, out, COLS, BLOCK)


derived_width = triton.heuristics({"COLS": lambda given: given["x"].shape[1]})(constant_width)


@pytest.mark.parametrize("kernel", [constant_width, derived_width, kernels.double])
@pytest.mark.parametrize("mode", ["tune", "lookup"])
def test_a_width_outside_the_key_never_gets_another_widths_winner(kernel, mode, monkeypatch):
    def doubles(tuner, cols):
        x, out = torch.rand(2, cols), torch.zeros(2, cols)
        tuner[(2,)](x, out, *[cols] * (kernel is not derived_width))
        return out.equal(2 * x), best(tuner)

    assert doubles(narrow := smallest_wins(kernel, 128, 32), 32) == (True, 32)
    monkeypatch.setenv("TILEFWK_AUTOTUNE", mode)
    assert doubles(smallest_wins(kernel, 128, 32), 100) == doubles(narrow, 100) == (True, 128)
    assert doubles(narrow, 32) == (True, 32)


@triton.jit
def write_page(row, cache, page, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(cache + page * 64 + at, tl.load(row + at))


@pytest.mark.parametrize("pages", [8, 2**19])
def test_another_thread_never_sees_a_trial_and_keeps_its_own_writes(pages):
    def other_work():
        seen.append(cache[:7].any().item())
        cache[7] += 1

    def meanwhile(_):
        thread = threading.Thread(target=other_work)
        thread.start()
        thread.join()

    cache, row, seen = torch.zeros(pages, 64)[:8], torch.rand(64), []
    configs = [triton.Config({"BLOCK": size}, pre_hook=meanwhile) for size in (32, 64)]
    tilefwk.autotune(configs, [])(write_page)[lambda meta: (64 // meta["BLOCK"],)](row, cache, 3)
    assert (len(seen) > 3, any(seen), stored_count()) == (True, False, 1)
    assert (cache[3].equal(row), cache[7].unique().tolist()) == (True, [len(seen)])


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "uint16", "uint32", "int64", "bfloat16", "float8_e4m3fn", "float64"]
)
def test_copies_of_any_type_and_layout_show_what_differs(dtype):
    whole = torch.zeros(4, 8).to(getattr(torch, dtype))
    copies = Copies({"pair": (whole.T[1:], 3)}, ["pair"], ["pair"])
    (view, number), results = copies.arguments["pair"], []
    copies.mark(["pair"] * (dtype != "bool"))
    for columns in (4, 3):
        copies.reset()
        view[:, :columns] = torch.full((7, columns), 4.0).to(whole.dtype)
        results.append(copies.result())
    full, short = results
    assert (view.stride(), number, only_bits(whole), copies.has_values(full)) == (
        (1, 8),
        3,
        0,
        True,
    )
    assert (copies.omits(short, full), copies.omits(full, short)) == (True, False)
    assert copies.difference(short, full, True).startswith("pair differs in 7 of 32")


def test_one_tensor_as_input_and_output_is_updated_once():
    x = torch.rand(2, 200)
    wanted = 2 * x
    (tuner := tuned(kernels.double, 128, 256, 512))[(2,)](x, x, 200)
    assert (best(tuner), x.equal(wanted)) == (512, True)


def test_without_memory_for_a_copy_the_safest_config_is_served(monkeypatch, caplog):
    def no_room(*_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(judging, "Copies", no_room)
    x, out = by_rows(tuner := tuned(kernels.double, 128, 256, 512))
    assert (best(tuner), out.equal(2 * x), stored_count()) == (256, True, 0)
    assert "cannot be copied or compared: OutOfMemoryError" in caplog.text


@pytest.mark.parametrize("sizes", [(256,), (256, 512)])
def test_a_capture_tunes_copies_and_reads_nothing(sizes, monkeypatch):
    state = SimpleNamespace(is_capturing=True, checks=0)
    npu = SimpleNamespace(
        is_initialized=lambda: True, is_current_stream_capturing=lambda: state.is_capturing
    )
    monkeypatch.setattr(torch, "npu", npu, raising=False)

    def check(_):
        state.checks += 1
        return True

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), keywords=None):
            self.names.add(function.__name__)
            return function(*arguments, **keywords or {})

    def captured(tuner):
        x, out = torch.rand(2, 200), torch.empty(2, 200)
        state.is_capturing, before, Calls.names = True, state.checks, set()
        with monkeypatch.context() as patch, Calls():
            patch.setattr(kernels.double, "run", lambda *_, **__: None)
            tuner[(2,)](x, out, 200)
        assert (Calls.names <= {"__get__"}, state.checks) == (True, before)
        state.is_capturing = False
        return tuner.timer.launched

    for served in (256, sizes[-1]):  # the first, and in the next process the stored winner
        tuner = tuned(kernels.double, *sizes, check=check)
        assert captured(tuner) == [served]
        before = state.checks
        by_rows(tuner)
        assert (best(tuner), state.checks > before) == (sizes[-1], True)


def test_a_pin_in_tritons_table_is_followed_and_a_cleared_table_is_filled_again():
    by_rows(tuner := tuned(kernels.double, 256, 512))
    row = (200, "torch.float32", "torch.float32")
    assert tuner.cache == {row: tuner.best_config}
    (tuner.cache[row],) = blocks(1024)
    x, out = by_rows(tuner)
    assert (best(tuner), out.equal(2 * x)) == (1024, True)
    tuner.cache.clear()
    by_rows(tuner)
    assert (best(tuner), list(tuner.cache)) == (512, [row])


def test_an_option_of_the_launch_and_a_constexpr_without_a_hash_are_taken():
    @triton.jit
    def picked(x, out, SIZES: tl.constexpr, BLOCK: tl.constexpr):
        kernels.double(x, out, SIZES[0], BLOCK)

    tuner, x = tuned(picked, 256, 512, key=[]), torch.rand(2, 200)
    for _ in range(2):
        tuner[(2,)](x, out := torch.empty(2, 200), [200], num_warps=2)
        assert (best(tuner), out.equal(2 * x), stored_count()) == (512, True, 1)


@triton.jit
def pointer_to(base, row, width):
    return base + row * width


@triton.jit
def tangled(a, b, c, d, table, n, WIDE: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr):
    lanes, source = tl.arange(0, WIDE), pointer_to(a, tl.load(table), n)
    values = tl.load(source + lanes[None, :], mask=lanes[None, :] < n)
    for start in range(0, n, STEP):
        at = start + tl.arange(0, STEP)
        tl.store(pointer=pointer_to(b, 1, n) + at, value=values.to(a.dtype.element_ty), mask=n > at)
    tl.atomic_max(c + tl.program_id(0) * ROWS + tl.arange(0, ROWS), values)
    tl.inline_asm_elementwise("", "", [d], tl.int32, False, 1)


def test_pointers_and_blocks_are_followed_through_callees_and_in_doubt_are_written():
    flow, tensors = dataflow_of(tangled), {"a", "b", "c", "d", "table"}
    assert (flow.read & tensors, flow.written & tensors) == (tensors - {"b"}, {"b", "c", "d"})
    assert (flow.covers, flow.widths["WIDE"], flow.axes["STEP"]) == ({"WIDE"}, {"n"}, {"n"})
    assert ("STEP" in flow.loop_steps, "ROWS" in flow.grid_steps - flow.loop_steps) == (True, True)


@triton.jit
def add_rows(x, out, rows, cols, ROWS: tl.constexpr, COLS: tl.constexpr, ADDED: tl.constexpr):
    row, col = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    inside = (row < rows) & (col < cols)
    tl.store(out + row * cols + col, tl.load(x + row * cols + col, mask=inside) + 1, mask=inside)


@pytest.mark.parametrize("grid", [lambda meta: (triton.cdiv(21, meta["ROWS"]),), (3,)])
def test_open_blocks_are_generated_and_hints_multiply_them(grid):
    options = {"hints": {"ADDED": [1, 2]}, "do_bench": lambda *_, **__: [1.0]}
    tuner = tilefwk.autotune(configs=[], key=["rows", "cols"], **options)(add_rows)
    x, out = torch.rand(2, 21, 50)
    tuner[grid](x, out, 21, 50)
    made = {tuple(each.kwargs.values()) for each in tuner.configs}
    rows = (32, 16, 8, 4, 2) if callable(grid) else (32, 16, 8)
    assert (made, out.equal(x + 1)) == ({(n, 64, added) for n in rows for added in (1, 2)}, True)
    with pytest.raises(tilefwk.InputError, match="ADDED is no block"):
        tilefwk.autotune(configs=[], key=[])(add_rows)[grid](x, out, 21, 50)


@triton.jit
def bump_at_distance(x, distance, n, BLOCK: tl.constexpr):
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(x + distance + at, tl.load(x + distance + at, mask=at < n) + 1, mask=at < n)


@triton.jit
def by_distance(x, y, place, n, BLOCK: tl.constexpr):
    bump_at_distance(x, place, n, BLOCK)


@triton.jit
def by_loaded_distance(x, y, place, n, BLOCK: tl.constexpr):
    bump_at_distance(x, tl.load(place), n, BLOCK)


@triton.jit
def by_address(x, y, place, n, BLOCK: tl.constexpr):
    bump_at_distance(tl.load(place).to(tl.pointer_type(tl.float32)), 0, n, BLOCK)


@triton.jit
def by_difference(x, y, place, n, BLOCK: tl.constexpr):
    bump_at_distance(x, (tl.load(place) - x.to(tl.int64)) // 4, n, BLOCK)


@pytest.mark.parametrize("hook", ["restore_value", "reset_to_zero"])
@pytest.mark.parametrize("kernel", [by_distance, by_loaded_distance, by_address, by_difference])
def test_a_kernel_that_leaves_its_tensors_is_tuned_as_under_triton(kernel, hook):
    x, y = torch.rand(100), torch.zeros(100)
    distance, before = (y.data_ptr() - x.data_ptr()) // 4, x.clone()
    places = {by_distance: distance, by_loaded_distance: torch.tensor([distance])}
    place = places.get(kernel, torch.tensor([y.data_ptr()]))
    tuner = tuned(kernel, 32, 64, key=["n"], **{hook: ["y"]})
    tuner[(1,)](x, y, place, 100)
    assert (y.unique().tolist(), x.equal(before), best(tuner), stored_count()) == ([1], True, 64, 0)
    # This is a new key to us but not to Triton, which would launch it once and reset nothing.
    tuner[(1,)](x, y, place, 100, num_ctas=1)
    assert (y.unique().tolist(), x.equal(before), best(tuner)) == ([2], True, 32)


@triton.jit
def scatter(x, slots, out, stride, group, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    target = out + tl.program_id(0) * stride + tl.load(slots + at, mask=at < n) + at // group
    tl.store(target, tl.load(x + at, mask=at < n), mask=at < n)


def test_views_strides_and_indices_stay_on_copies():
    buffer = torch.rand(1, 40)
    x, out, slots = buffer[0, :20], buffer[:, 20:], torch.arange(20).flip(0)
    tuner = tuned(scatter, 32, 64, key=[])
    tuner[(1,)](x, slots, out, out.stride(0), 4096, 20)
    assert (out[0].equal(x.flip(0)), stored_count()) == (True, 1)
