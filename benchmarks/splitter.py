"""One attention split, whose cost must follow its rows and not its blocks."""

import json
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.comparing import REFERENCE, Row, cpu_seconds, in_turn, ratio
from tilefwk.split import compile_splitter, split
from tilefwk.split.cases import Case, parse_case

CASE = "prefill-causal-128k"
CALLS = 300


def seconds_per_split(case: Case) -> float:
    arguments = case.problem, case.params, case.cores, case.vec_cube_ratio

    def calls() -> None:
        for _ in range(CALLS):
            split(*arguments)

    return cpu_seconds(calls) / CALLS


def run() -> Iterator[Row]:
    compile_splitter()
    text = (REFERENCE / "vectors" / "split_speed_cases.jsonl").read_text()
    line = next(line for line in map(json.loads, text.splitlines()) if line["name"] == CASE)
    case = parse_case(line)
    result = split(case.problem, case.params, case.cores, case.vec_cube_ratio)
    if result.as_json() != line["expected"]:
        raise RuntimeError(f"{CASE} is split otherwise than by the vendor")
    narrow = replace(case, params=case.params._replace(s2_base_size=case.params.s2_base_size // 64))
    times = in_turn(lambda: seconds_per_split(narrow), lambda: seconds_per_split(case), rounds=11)
    yield ratio("Split of the same rows in 64 times the blocks / as they are", *times, at_most=1.5)
