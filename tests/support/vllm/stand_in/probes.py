"""Makes tilefwk's plugin take a tiny model for a large one, and shows what it does in an engine.

STAND_IN_PROBES names a folder. Each step goes to `steps.jsonl` there, and its file `mode` is read
whenever a request comes: `shuffle` forces swaps in every step, and `silent` sends no order.
"""

import json
import os
import random
import time
from dataclasses import replace
from pathlib import Path

KEYS_EACH = 64  # that a tiny model's key stands for
HEADS = {"q_heads": 28, "kv_heads": 4, "head_dim": 128}


def register():
    if "STAND_IN_PROBES" not in os.environ:
        return
    from tilefwk.integrations.vllm import engine, settings, trial
    from tilefwk.kinds.attention.order import reach, stream

    if hasattr(engine, "is_probed"):
        return
    engine.is_probed = True
    trial.PAIRS = int(os.environ.get("STAND_IN_PAIRS", trial.PAIRS))
    settings.ServedAttention = lambda *given, **named: replace(
        reach.ServedAttention(*given, **named), dtype="bf16", **HEADS
    )
    reorder = stream.reorder
    stream.reorder = lambda dealer, q, keys, most: reorder(dealer, q, keys * KEYS_EACH, most)
    _probe(engine, stream, Path(os.environ["STAND_IN_PROBES"]))


def _probe(engine, stream, folder):
    note_request, line_up = engine.Engine.note_request, stream.OrderStream.line_up
    note_scheduled, note_result = engine.Engine._note_scheduled, engine.Engine._note_result
    attribute, draw, now, sent = engine.ORDER_ATTRIBUTE, random.Random(0), {}, {}

    def read_mode(self, request):
        now["mode"] = (folder / "mode").read_text()
        engine.ORDER_ATTRIBUTE = "unread" if now["mode"] == "silent" else attribute
        note_request(self, request)

    def shuffled(*arguments):
        lineup = line_up(*arguments)
        if now["mode"] == "shuffle":
            decodes = draw.sample(lineup.requests[: lineup.decodes], lineup.decodes)
            lineup = replace(lineup, requests=decodes + lineup.requests[lineup.decodes :])
        now["ours"] = lineup.requests[: lineup.decodes]
        return lineup

    def timed(self, output):
        now["ours"], began = [], time.thread_time()
        note_scheduled(self, output)
        sent[id(output)] = now["ours"], time.thread_time() - began

    def logged(self, output, result):
        flight, began = self._flying.get(id(output)), time.thread_time()
        note_result(self, output, result)
        result_seconds, (ours, schedule_seconds) = time.thread_time() - began, sent.pop(id(output))
        if flight:
            line = {
                "mode": now["mode"],
                "requests": len(result.req_ids),
                "is_obeyed": [each for each in result.req_ids if each in ours] == ours,
                "is_stock": list(flight.stock or result.req_ids) == result.req_ids,
                "schedule_us": schedule_seconds * 1e6,
                "result_us": result_seconds * 1e6,
            }
            if self._auto and self._auto.trial:
                line["row"] = self._auto.trial.rows[-1:]
            with (folder / "steps.jsonl").open("a") as file:
                print(json.dumps(line), file=file)

    engine.Engine.note_request, stream.OrderStream.line_up = read_mode, shuffled
    engine.Engine._note_scheduled, engine.Engine._note_result = timed, logged
