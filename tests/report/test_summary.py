"""The table that `tune`, `replay` and `estimate` print."""

from support.cli import ADD, GRAPH, MATMUL, run, write_ops

PINNED = ADD | {"tiling": {"block_dim": 2}}


def test_a_narrow_terminal_loses_columns_and_splits_no_word(tmp_path):
    path = write_ops(tmp_path, [PINNED, MATMUL | {"measured_us": 12, "n": 151936}])
    wide, narrow = (run("estimate", path, env={"COLUMNS": n}).stdout for n in ("160", "72"))
    assert "range" in wide.splitlines()[1]
    assert "range" not in narrow.splitlines()[1]
    assert "200x151936x640" in narrow
    assert max(map(len, narrow.partition("Next:")[0].splitlines())) <= 72


def test_nothing_is_called_tuned_that_was_not(tmp_path):
    printed = run("estimate", write_ops(tmp_path, [PINNED, GRAPH]), "--top", 0).stdout
    assert " pinned " in next(line for line in printed.splitlines()[1:] if "Add" in line)
    assert "pinned: at the tiling that the workload pins" in printed
    assert "tuned" not in printed.partition("Next:")[0]


def test_a_profiled_time_under_the_roofline_is_pointed_out(tmp_path):
    for measured_us, is_noted in (0.01, True), (50, False):
        path = write_ops(tmp_path, [MATMUL | {"measured_us": measured_us}])
        assert ("under the roofline" in run("estimate", path).stdout) == is_noted


def test_a_large_gain_is_doubted_and_the_vendors_share_of_it_is_named(tmp_path):
    indexer = {"kind": "sparse_indexer_grad", "dtype": "bf16", "layout": "BSND", "sparse_mode": 3}
    indexer |= {"q_lens": 2048, "kv_lens": 512, "q_heads": 8, "head_dim": 128, "topk": 512}
    printed = run("tune", write_ops(tmp_path, [indexer]), "--direct", "--top", 0).stdout
    assert "rare on real chips" in printed
    assert "Over the vendor's best, that is 1." in printed
    assert "rare on real chips" not in run("tune", write_ops(tmp_path, [MATMUL]), "--direct").stdout
