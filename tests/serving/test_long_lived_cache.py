import time

import tilefwk
from support.cli import MATMUL, write_ops

SOC = "910B2"


def tune(folder, op, **options):
    tilefwk.tune(tilefwk.load(write_ops(folder, [op])), direct=True, trials=0, **options)


def test_a_store_that_is_swapped_for_one_with_as_many_changes_is_noticed(tmp_path, home):
    other = MATMUL | {"dtype": "fp16"}
    tune(tmp_path, MATMUL)
    tune(tmp_path, other, url=f"sqlite:///{tmp_path}/new.db")
    with tilefwk.open_cache(read_only=True) as cache:
        assert cache.lookup(tilefwk.make_op(**other), SOC).source == "default"
        (tmp_path / "new.db").replace(home / "tilefwk.db")
        time.sleep(0.06)
        assert cache.lookup(tilefwk.make_op(**other), SOC).source == "cache"
