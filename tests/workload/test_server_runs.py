"""What is wrong with a serve command, the steps of its run, and how the views show both."""

import json
import random
import shlex
from collections import Counter, deque
from itertools import combinations

import pytest

import tilefwk
from support.cli import only_line, run, run_json
from support.reference import shared
from support.scripts import EXPERTS, QWEN, resolved, write_script, write_traffic
from tilefwk.base.errors import InputError
from tilefwk.workload import write_workload
from tilefwk.workload.server import scheduling
from tilefwk.workload.server.findings import Load, findings_of
from tilefwk.workload.server.graphs import least_padding_sizes, padding_tokens
from tilefwk.workload.server.scheduling import Capacity, schedule
from tilefwk.workload.server.script import open_script
from tilefwk.workload.server.traffic import Request, chat_requests, read_traffic

AIV = "export HCCL_OP_EXPANSION_MODE=AIV\nvllm serve ./model -tp 4 "
DRAFTS = """-sc '{"method": "eagle3", "num_speculative_tokens": 2}'"""
ROOMY = Load(8, 500, 1500, {}, {})


def findings(folder, flags, release="0.23", soc="910B3", load=ROOMY, start=AIV):
    script = open_script(write_script(folder, start + flags), soc, {"release": release})
    return findings_of(script.resolve(), load, script.resolve)


@pytest.mark.parametrize(
    ("flags", "action", "cure"),
    [
        ("--max-num-seqs 12", "9 to 12 requests have no graph", "-sizes 1 2 4 8 12"),
        (f"--max-num-seqs 10 {DRAFTS}", "9 to 10 requests have no graph", "3 6 9 18 24 30"),
        ("--max-num-seqs 20 --max-cudagraph-capture-size 20", "17 to 20", "16 20 --max-cud"),
        ("--max-num-seqs 12 -cc.cudagraph_capture_sizes+ 1,8,16", "no full graph", "[1,8,12,16]"),
        ("--enforce-eager --max-num-seqs 12", "eager mode", "--no-enforce-eager --cudagraph"),
        ("-cc.cudagraph_mode=piecewise", "only piecewise", "FULL_AND_PIECEWISE"),
        ("""-cc '{"mode": 3}' -cc.cudagraph_mode=FULL""", "cancels another", '"mode": 3'),
        ("""--additional-config '{"torchair": 1}'""", "0.23 ignores torchair", "{}"),
        (
            "--additional-config.ascend_compilation_config.enable_npugraph_ex true",
            "cancel enable_npugraph_ex",
            "FULL_DECODE_ONLY",
        ),
        ("--block-size 64", "--block-size is ignored", "--block-size 128"),
        ("--max-num-seqs 8 --cudagraph-capture-sizes 8 4096", "from 4096 up", "tokens 4096"),
        ("--gpu-memory-utilization 0.32", "may not start", "--max-model-len"),
    ],
)
def test_a_finding_comes_with_flags_that_cure_it(tmp_path, flags, action, cure):
    (found,) = findings(tmp_path, flags)
    assert action in found.action
    assert cure in found.command
    replaces = "'{" in flags and "'{" in found.command
    assert findings(tmp_path, found.command if replaces else f"{flags} {found.command}") == ()


def test_a_sound_command_has_no_finding(tmp_path):
    assert findings(tmp_path, "--max-num-seqs 48") == ()
    assert findings(tmp_path, "--max-num-seqs 12", release="0.35") == ()
    newer_keys = "--max-num-seqs 600 -cc.max_decode_cudagraph_capture_requests=600"
    assert findings(tmp_path, newer_keys, release="0.35") == ()
    producer = """--enforce-eager --kv-transfer-config '{"kv_role": "kv_producer"}'"""
    assert findings(tmp_path, producer) == ()


def test_findings_about_the_script_around_the_flags(tmp_path):
    (lost,) = findings(tmp_path, "\\\n  # --enforce-eager \\\n  --max-num-seqs 64")
    assert (lost.command, "line 4" in lost.evidence) == ("--max-num-seqs 64", True)
    (tmp_path / "flags.yaml").write_text("max-num-seqs: 12")
    assert [each.command for each in findings(tmp_path, "--config=flags.yaml")] == [
        "--config flags.yaml"
    ]
    start = "VLLM_ASCEND_ENABLE_NZ=2 vllm serve ./model -tp 4"
    assert [each.command for each in findings(tmp_path, "", "0.35", start=start)] == [
        """--additional-config '{"weight_nz_mode": 2}'""",
        "export HCCL_OP_EXPANSION_MODE=AIV",
    ]


def test_every_cure_gives_all_decode_batches_a_graph(tmp_path):
    generator, cured = random.Random(0), 0
    for _ in range(80):
        sequences, drafts = generator.randint(4, 400), generator.choice([0, 0, 1, 2, 3])
        mode = generator.choice(["FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"])
        flags = f"--max-num-seqs {sequences} -cc.cudagraph_mode={mode}"
        flags += f" --spec-method ngram --spec-tokens {drafts}" * bool(drafts)
        flags += " --additional-config.enable_flashcomm1=true" * (
            drafts != 2 and sequences % 3 == 0
        )
        release, soc = generator.choice(["0.23", "0.35"]), generator.choice(["910B3", "950PR"])
        script = open_script(write_script(tmp_path, AIV + flags), soc, {"release": release})
        found = findings_of(now := script.resolve(), ROOMY, script.resolve)
        assert found or now.server.largest_captured_batch == sequences
        for each in found:
            server = script.resolve(each.changes).server
            assert server.largest_captured_batch == server.max_num_seqs, (flags, release, soc)
            cured += 1
    assert cured > 30


def test_the_sizes_waste_least_on_padding():
    generator = random.Random(1)
    for _ in range(20):
        steps = {generator.randint(1, 14): generator.randint(1000, 9000) for _ in range(7)}
        sizes = least_padding_sizes(steps, 4, 1, 14)
        best = min(padding_tokens(steps, (*each, 14)) for each in combinations(range(1, 14), 3))
        assert (len(sizes), sizes[-1]) == (4, 14)
        assert padding_tokens(steps, sizes) <= best + 0.02 * sum(steps.values())


def test_findings_from_traffic(tmp_path):
    traffic = write_traffic(tmp_path, [(30_000, 400)] * 60 + [(50_000, 1)])
    script = write_script(tmp_path, AIV + "--max-num-seqs 64")
    server = tilefwk.load(script, "910B3", traffic=traffic).server
    pool, too_long, padding = server.findings
    assert server.kv_pool_tokens // 30_400 == 21
    assert (pool.action, pool.command) == (
        "The KV pool holds 21 requests, not 64",
        "--max-num-seqs 16",
    )
    assert too_long.action == "--max-model-len rejects 1 of these requests"
    assert "21" in shlex.split(padding.command)


def step_by_step(requests, clients, seats, budget, pool):
    """The scheduler as it is described, with one turn of the loop for every step."""
    unsent, waiting, running, steps = deque(requests), deque(), [], Counter()
    while unsent or waiting or running:
        while unsent and len(waiting) + len(running) < clients:
            waiting.append([0, *unsent.popleft()])  # computed, known and missing tokens
        is_full = False
        while len(running) > 1 and sum(known for _, known, _ in running) > pool:
            waiting.appendleft([0, *running.pop()[1:]])
            is_full = True
        left = budget
        for index in range(seats):
            may_start = index == len(running) and waiting and left and not is_full
            if may_start and (not running or sum(e[1] for e in (*running, waiting[0])) <= pool):
                running.append(waiting.popleft())
            if index < len(running):
                request = running[index]
                request[0] += (taken := min(request[1] - request[0], left))
                left -= taken
        for request in running:
            if request[0] == request[1]:
                request[1:] = request[1] + 1, request[2] - 1
        running = [each for each in running if each[2]]
        steps[budget - left] += 1
    return steps


@pytest.mark.parametrize("seed", range(12))
def test_stretches_give_the_steps_of_a_plain_scheduler(tmp_path, seed):
    generator = random.Random(seed)
    requests = [Request(generator.randint(2, 300), generator.randint(1, 90)) for _ in range(60)]
    clients, seats = generator.randint(1, 30), generator.randint(1, 20)
    pool = generator.choice([500, 1500, 10**6])
    now = resolved(tmp_path, f"-tp 4 --max-num-seqs {seats} --max-num-batched-tokens 100")
    found = schedule(now.server, now.attention, Capacity(pool, 0), requests, clients)
    steps = found.decode_steps + found.prompt_steps
    assert steps == step_by_step(requests, clients, seats, 100, pool)
    assert sum(each.weight for each in found.sample) == steps.total()


def test_the_sample_stands_for_every_step(tmp_path, monkeypatch):
    script = write_script(tmp_path, AIV + "--max-num-seqs 16 --max-num-batched-tokens 512")
    traffic = write_traffic(tmp_path, [(4 * a, 1 + b // 8) for a, b in chat_requests(40)])
    sampled = tilefwk.estimate(tilefwk.load(script, "910B3", traffic=traffic))
    monkeypatch.setattr(scheduling, "_SAMPLES", dict.fromkeys(scheduling._SAMPLES, 10**4))
    whole = tilefwk.estimate(tilefwk.load(script, "910B3", traffic=traffic))
    assert len(whole.kernels) > 2 * len(sampled.kernels)
    assert sampled.default_us == pytest.approx(whole.default_us, rel=0.01)
    assert sampled.stock_gain == pytest.approx(whole.stock_gain, abs=0.003)


def test_the_workload_has_the_servers_shapes_and_the_runs_counts(tmp_path):
    script = write_script(tmp_path, AIV + f"--max-num-seqs 16 --max-num-batched-tokens 3K {DRAFTS}")
    workload = tilefwk.load(script, "910B3", traffic=write_traffic(tmp_path, chat_requests(30)))
    server = workload.server
    products = [
        op for op in workload.ops if op.name.endswith(" qkv_proj") and "draft" not in op.name
    ]
    assert {op.m for op in workload.ops if op.name.endswith("qkv_proj")} >= {
        *server.capture_sizes,
        3072,
    }
    assert {op.m for op in products if op.step == "decode"} <= {*server.capture_sizes}
    assert {op.n for op in products} == {(64 + 2 * 8) * 128 // 4}
    launches = [
        op.count for op in workload.ops if op.name.endswith("qkv_proj") and op.step != "start-up"
    ]
    assert sum(launches) == (64 + 2) * server.run.steps  # a layer for each draft token
    decodes = [op for op in workload.ops if op.kind == "attention" and op.step == "decode"]
    assert {op.q_lens for op in decodes} == {3, 1}  # the drafts are checked, and then made


def test_experts_are_spread_over_tensor_and_data_parallel_ranks(tmp_path):
    script = write_script(tmp_path, "-tp 2 -dp 4 -ep --max-num-seqs 8", EXPERTS)
    workload = tilefwk.load(script, "A3", traffic=write_traffic(tmp_path, chat_requests(40)))
    assert (workload.server.run.clients, workload.server.expert_parallel) == (32, True)
    assert workload.server.run.mean_batch <= 8
    assert {len(op.group_tokens or ()) for op in workload.ops if op.kind == "matmul"} == {
        0,
        64 // 8,
    }
    assert "MoeDistributeDispatchV2" in {op.op for op in workload.ops if op.kind == "fixed"}


@pytest.mark.parametrize(
    ("flags", "release", "reason"),
    [("", "0.23", ""), ("--kv-cache-dtype int8", "0.23", "quantised KV"), ("", "0.18", "not 0.18")],
)
def test_the_gain_counts_only_orders_that_are_served(tmp_path, flags, release, reason):
    script = write_script(tmp_path, f"-tp 4 -q ascend --max-num-seqs 32 {flags}")
    traffic = write_traffic(tmp_path, [(8 * a, b) for a, b in chat_requests(100)])
    workload = tilefwk.load(script, "910B3", traffic=traffic, release=release)
    report = tilefwk.estimate(workload)
    assert reason in report.server.why_unordered
    assert report.stock_gain == 1 if reason else 1.01 < report.stock_gain < 1.2
    assert "No bank reaches this server: its products are quantised" in report.server.text
    assert ("No order reaches this server" in report.server.text) == bool(reason)
    times = report.server.times
    write_workload(workload, tmp_path / "run.json")
    again = tilefwk.load(tmp_path / "run.json")
    assert (again.ops, again.steps_add_up) == (workload.ops, True)
    assert sum(times.shares.values()) == pytest.approx(1)
    assert 1e6 / times.tokens_per_second < times.token_us < times.token_with_prompts_us


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("AzureLLMInferenceTrace_conv.csv", (3_450_308, 778_247)),
        ("conversation_trace.jsonl", (40_550_180, 1_048_832)),
    ],
)
def test_the_published_traces_are_read(name, tokens):
    requests = read_traffic(shared(f"data/traffic/{name}"))
    assert tuple(map(sum, zip(*requests, strict=True))) == tokens


@pytest.mark.parametrize(
    "text",
    [
        "Our log\n\nTime;Prompt tokens;Completion tokens\n"
        "1;1.200;7\n;;\n2;9;0\n3;30,0;5\nTotal;1239;12",
        'ContextTokens,GeneratedTokens\r\n"1,200",7\r\nContextTokens,GeneratedTokens\r\n30,5\r\n',
        "task,input_len,output_len\n# one day\nsummarize,1200,7\nsum-up,30,5\nGrand Total,1230,12",
        '{"input_length": 1200, "output_length": 7}\n\n{"output_len": "5", "input_len": 30.0}',
        json.dumps(
            [{"prompt_tokens": a, "output_tokens": b} for a, b in [(1200, 7), (30, 5)]], indent=1
        ),
    ],
)
def test_logs_as_people_save_them(tmp_path, text):
    (tmp_path / "log").write_text(text, encoding="utf-16")
    assert read_traffic(tmp_path / "log") == [(1200, 7), (30, 5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "ContextTokens and GeneratedTokens"),
        ("ContextTokens,GeneratedTokens\n5,1\n-5,1", "line 3: '-5' is not a length"),
        ("ContextTokens,GeneratedTokens\n5,1\n#DIV/0!,1", "line 3: '#DIV/0!' is not a length"),
        ("ContextTokens,GeneratedTokens\n#N/A,1\n5,1", "line 2: '#N/A' is not a length"),
        ("input_len,output_len\n1200,7\n9,0\n30,5\n1239,12\n\n", "line 5: .* sums of all above"),
        ("task,input_len,output_len\na,1200,7\nb,30,5\nSummary,1230,12", "line 4: .* sums of all"),
        ("ContextTokens,GeneratedTokens\n1,200,7", "line 2: there are 3 cells under 2 titles"),
        ('{"input_length": 1, "output_length": 1}\n{"input_length": 1}', "line 2: .* missing"),
        ("ContextTokens,GeneratedTokens\n", "has no requests"),
    ],
)
def test_a_bad_log_names_its_line(tmp_path, text, message):
    (tmp_path / "log").write_text(text)
    with pytest.raises(InputError, match=f"log.*{message}"):
        read_traffic(tmp_path / "log")


def test_a_new_user_sees_the_missing_graph_and_its_cure_first(tmp_path):
    write_script(tmp_path, "vllm serve Qwen/Qwen3-32B -tp 4 --max-num-seqs 12", name="start")
    assert "--model" in only_line(run("explain", "start", cwd=tmp_path, code=2).stderr)
    words = ("start", "--model", "model", "--traffic", write_traffic(tmp_path, chat_requests(30)))
    screen = " ".join(run("explain", *words, cwd=tmp_path).stdout.splitlines()[:24])
    run("report", *words, "-o", "page.html", cwd=tmp_path)
    for view in (" ".join(screen.split()), (tmp_path / "page.html").read_text()):
        assert "9 to 12 requests have no graph" in view
        assert "--cudagraph-capture-sizes 1 2 4 8 12" in view
        assert "vllm-ascend 0.23 (assumed" in view
    report = run_json("explain", *words, cwd=tmp_path)
    assert report["advice"][0]["topic"] == "settings"
    assert (report["server"]["capture_sizes"], report["server"]["graph_mode"]) == (
        [1, 2, 4, 8],
        "FULL_AND_PIECEWISE",
    )


def test_a_workload_that_mentions_the_command_is_no_script(tmp_path, caplog):
    path = tmp_path / "ops.yaml"
    path.write_text("# for vllm serve\nsoc: 910B3\nops: []")
    assert tilefwk.load(path, clients=3).server is None
    assert "--clients has no effect" in caplog.text


def test_a_schedule_tunes_a_script_with_its_options_from_any_folder(tmp_path):
    tiny = QWEN | {"num_hidden_layers": 1}
    write_script(
        tmp_path, "vllm serve Qwen/Absent --max-num-seqs 1 --max-num-batched-tokens 8", tiny
    )
    write_traffic(tmp_path, [(8, 3)])
    add = (
        "schedule",
        "add",
        "night",
        "tune",
        "serve.sh",
        "--every=1d",
        "--trials=0",
        "--clients=2",
    )
    assert "--model" in only_line(run(*add, cwd=tmp_path, code=2).stderr)
    run(*add, "--model=model", "--traffic=traffic.csv", "--release=0.35", cwd=tmp_path)
    (row,) = run_json("schedule", "run", "night", "--direct")["rows"]
    assert (row["file"], row["change"]) == ("serve.sh", "new")
    assert row["searched"] > 0


def test_a_size_that_only_the_sample_has_gains_nothing_and_gets_no_record(tmp_path):
    def prompt_products(lengths):
        traffic = write_traffic(tmp_path, [(length, 50) for length in lengths])
        workload = tilefwk.load(script, "910B3", traffic=traffic, clients=1)
        return [op for op in workload.ops if op.step == "prefill" and "qkv_proj" in op.name]

    script = write_script(tmp_path, "-tp 4 --max-num-seqs 1", QWEN | {"num_hidden_layers": 2})
    assert [(op.m, op.tiling) for op in prompt_products([1328] * 200)] == [(1328, None)]
    varied = prompt_products([*range(600, 2000, 7), *[2048] * 50])
    assert ([op.m for op in varied if not op.tiling], len(varied) > 5) == ([2048], True)
    given = script, "--soc", "910B3", "--traffic", tmp_path / "traffic.csv", "--clients", "1"
    kernels = run_json("estimate", *given)["kernels"]
    kept = [each for each in kernels if each["source"] == "pinned" and each["kind"] != "attention"]
    assert {each["gain"] for each in kept} == {1}
