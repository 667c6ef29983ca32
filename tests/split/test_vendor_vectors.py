import json

import pytest

from support.reference import shared
from tilefwk.split import end_point_faults, flash_decode_records, split
from tilefwk.split.cases import parse_case, split_lines

FILES = ["vectors/split_vectors.jsonl", "vectors/split_speed_cases.jsonl"]


def read(name):
    return [json.loads(line) for line in shared(name).read_text().splitlines()]


@pytest.mark.parametrize("name", FILES)
def test_the_vendor_policy_matches_every_field(name):
    assert list(split_lines(shared(name), "vendor")) == [line["expected"] for line in read(name)]


@pytest.mark.parametrize("name", FILES)
def test_the_optimal_policy_reaches_the_known_optimum(name):
    costs = [result["max_cost"] for result in split_lines(shared(name), "optimal")]
    assert costs == [line["optimal_max_cost"] for line in read(name)]


@pytest.mark.parametrize("policy", ["vendor", "optimal"])
def test_end_points_lie_on_the_grid_and_imply_the_flash_decode_records(policy):
    for case in map(parse_case, read(FILES[0])):
        result = split(case.problem, case.params, case.cores, case.vec_cube_ratio, policy)
        assert end_point_faults(case.problem, case.params, result.ends) == []
        derived = flash_decode_records(case.problem, case.params, result.ends, case.vec_cube_ratio)
        assert derived == result.fd_res
