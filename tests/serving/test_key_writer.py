import random
from dataclasses import astuple

import tilefwk
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import KeyWriter, function_key


def test_a_key_from_a_familys_form_is_the_function_key():
    draw = random.Random(0)
    writers = [KeyWriter(Target(find_chip(soc))) for soc in ("910B2", "950PR")]
    for number in range(400):
        batch = draw.choice([1, 2, 32])
        lengths = [draw.randint(0, 9000) for _ in range(batch)]
        op = tilefwk.make_op(
            kind="attention",
            name=f"100% of {number}",
            q_heads=32,
            head_dim=128,
            batch=batch,
            q_lens=draw.choice([1, lengths]),
            kv_lens=draw.choice([0, 4096, lengths]),
            **draw.choice([{}, {"kv_heads": 8}, {"layout": "TND"}, {"l2": "warm"}]),
            **draw.choice([{}, {"sparse_mode": 4, "pre_token": 64}, {"tiling": {"cores": 4}}]),
        )
        for writer in writers:
            assert astuple(writer.key(op)) == astuple(function_key(op, writer.target))
