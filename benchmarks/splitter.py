"""One attention split, beside the vendor's C++."""

import json
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.comparing import REFERENCE, Row, cpu_seconds, in_turn, ratio
from tilefwk.split import compile_splitter, split
from tilefwk.split.cases import Case, parse_case

# g++ 12 -O2 with logging removed, on one AMD EPYC core like ours; the quietest median of 2001.
VENDOR_US = {
    "decode-b32-ragged-32k": 3.7,
    "decode-b256-ragged-32k": 22,
    "prefill-causal-8k": 12,
    "prefill-causal-128k": 167,
}
CALLS = 300
ROUNDS = 101  # the quietest counts, as it did for the vendor


def seconds_per_split(case: Case) -> float:
    arguments = case.problem, case.params, case.cores, case.vec_cube_ratio

    def calls() -> None:
        for _ in range(CALLS):
            split(*arguments)

    return cpu_seconds(calls) / CALLS


def run() -> Iterator[Row]:
    compile_splitter()
    text = (REFERENCE / "vectors" / "split_speed_cases.jsonl").read_text()
    lines = {line["name"]: line for line in map(json.loads, text.splitlines())}
    for name, vendor_us in VENDOR_US.items():
        case = parse_case(lines[name])
        result = split(case.problem, case.params, case.cores, case.vec_cube_ratio)
        if result.as_json() != lines[name]["expected"]:
            raise RuntimeError(f"{name} is split otherwise than by the vendor")
        seconds = min(seconds_per_split(case) for _ in range(ROUNDS))
        yield ratio(f"Split of {name} / the vendor's C++", seconds, vendor_us / 1e6, at_most=5)
    narrow = replace(case, params=replace(case.params, s2_base_size=case.params.s2_base_size // 64))
    times = in_turn(lambda: seconds_per_split(narrow), lambda: seconds_per_split(case), rounds=11)
    yield ratio("Split of the same rows in 64 times the blocks / as they are", *times, at_most=1.5)
