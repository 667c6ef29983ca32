"""The search of `tune-server` on made-up servers, beside Optuna's TPE and a particle swarm.

The spaces are the real default ones of real commands. What a setting does is drawn from the ranges
that others have published, with cliffs, failures and 3% of noise. The held-out commands, seeds and
contrary servers were fixed before the search was developed on the others.
"""

import json
import math
import random
from collections.abc import Callable, Iterator
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import optuna

from benchmarks.comparing import Row
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.settings import SettingsOp, SettingsTemplate
from tilefwk.kinds.target import Target
from tilefwk.space import Tiling
from tilefwk.tuning.device.device import Device
from tilefwk.tuning.device.runner import Reading, Run, RunFailedError, Runner
from tilefwk.tuning.device.runs import Runs
from tilefwk.tuning.server.options import USUAL_STARTS
from tilefwk.tuning.server.search import Search
from tilefwk.tuning.server.space import default_choices, labels_of
from tilefwk.workload.server.script import open_script, read_script

_NOISE = 0.03
_PEER_STARTS = 32
_DENSE = {
    "model_type": "qwen3", "num_hidden_layers": 8, "hidden_size": 5120, "intermediate_size": 25600,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936,
    "max_position_embeddings": 40960, "torch_dtype": "bfloat16",
}  # fmt: skip
_EXPERTS = _DENSE | {
    "model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 4,
    "moe_intermediate_size": 768,
}  # fmt: skip
_DRAFTS = """-sc '{"method": "eagle3", "model": "d", "num_speculative_tokens": %d}'"""
_DECODE_ONLY = "-cc.cudagraph_mode=FULL_DECODE_ONLY"
Command = tuple[str, dict[str, Any], int, str, str]  # flags, config, clients, chip and release
DEVELOPED: list[Command] = [
    ("-tp 4", _DENSE, 32, "910B3", "0.23"),
    ("-tp 2 --enforce-eager --max-num-seqs 16", _DENSE, 64, "910B3", "0.23"),
    (f"-tp 4 --max-num-seqs 32 {_DRAFTS % 8}", _DENSE, 32, "910B3", "0.23"),
    (f"-tp 4 -dp 2 -ep --max-num-seqs 12 {_DECODE_ONLY}", _EXPERTS, 24, "910B3", "0.23"),
]
HELD_OUT: list[Command] = [
    ("--max-num-seqs 20 --max-num-batched-tokens 8192", _DENSE, 48, "910B4", "0.23"),
    ("-tp 8 -O1 --no-async-scheduling", _EXPERTS, 128, "910B2", "0.35"),
    (f"-tp 2 -dp 4 -ep {_DRAFTS % 2} {_DECODE_ONLY}", _EXPERTS, 96, "910_9382", "0.35"),
    ("-tp 8 --max-num-batched-tokens 16384", _DENSE, 16, "910_9382", "0.23"),
]
# By a part of a setting's name: the range of its gain, and the chance that it fails.
_SWITCHES = {
    "xlite": (0.9, 1.95, 0.3),
    "weight_nz": (0.99, 1.05, 0.05),
    "HCCL": (0.99, 1.05, 0.02),
    "flashcomm": (0.93, 1.1, 0.15),
    "balance": (0.98, 1.18, 0.05),
    "fused_mc2": (0.95, 1.15, 0.3),
    "tensor-parallel": (1 / 1.39, 1.39, 0.2),
    "expert-parallel": (0.85, 1.15, 0.15),
    "async": (1.0, 1.15, 0.02),
    "cudagraph_mode": (0.92, 1.08, 0.05),
}


class Space:
    """The default space of a command. No candidate is refused, or the same as another."""

    def __init__(self, command: Command) -> None:
        flags, config, self.clients, soc, release = command
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            (path := Path(folder, "serve.sh")).write_text(f"vllm serve {folder} {flags}\n")
            self.server = read_script(
                path, soc, {"release": release, "clients": self.clients}
            ).server
            script = open_script(path, soc, {"release": release})
            assert self.server
            choices = default_choices(script, self.server.findings, self.clients, False, {})
        names = dict.fromkeys(("model", "config", "device", "release", "script", "traffic"), "")
        op = SettingsOp(**names, ranks=1, clients=1, choices=labels_of(choices))
        self.template = SettingsTemplate(op, Target(find_chip(soc)), {})
        self.choices = [
            [c for c in choices if c.setting == p.name] for p in self.template.parameters
        ]
        self.guesses = [[each.guess for each in own] for own in self.choices]
        self.findings = tuple(
            next((at for at, each in enumerate(own, 1) if each.is_finding), 0)
            for own in self.choices
        )

    def same_as(self, tiling: Tiling) -> Tiling:
        return tiling


class MadeUpServer(Runner):
    """`contrary` turns half of the switches' gains into losses. On a `flat` one, nothing gains."""

    def __init__(self, space: Space, seed: int, kind: str) -> None:
        super().__init__(space.template)
        self._space, self._kind, self.noise = space, kind, random.Random(f"noise {seed}")
        draw = random.Random(f"{seed} {space.template.op.choices}")

        def between(least: float, most: float) -> float:
            return draw.uniform(math.log(least), math.log(most))

        self._half_batch, self._cliff = math.exp(between(20, 200)), between(1.08, 3.07)
        self._best_budget, self._bend = between(1024, 16384), draw.uniform(0, 0.05)
        self._most_budget = draw.choice([4096, 8192, math.inf, math.inf])
        self._accepted, self._draft_cost = draw.uniform(0.4, 0.8), draw.uniform(0.08, 0.25)
        self._gains: dict[tuple[int, int], float | None] = {}
        for at, own in enumerate(space.choices):
            for value, choice in enumerate(own, 1):
                usual = next((v for k, v in _SWITCHES.items() if k in choice.setting), (1, 1, 0))
                sign = draw.choice([-1, 1]) if kind == "contrary" else 1
                gain = sign * between(*usual[:2])
                self._gains[at, value] = None if draw.random() < usual[2] else gain
        pairs = list(combinations(self._gains, 2))
        interplay = 0.03 if kind == "contrary" else 0.01
        self._pairs: dict[object, float | None] = {p: draw.gauss(0, interplay) for p in pairs}
        self._pairs[draw.choice(pairs)] = None

    def speed(self, tiling: Tiling) -> float | None:
        """Returns the logarithm of the true throughput, or None for a server that fails."""
        space, server = self._space, self._space.server
        assert server
        chosen = [(at, value) for at, value in enumerate(tiling) if value]
        parts = [*map(self._gains.get, chosen), *map(self._pairs.get, combinations(chosen, 2))]
        choices = [space.choices[at][value - 1] for at, value in chosen]
        changes = {name: value for each in choices for name, value in each.changes.items()}
        budget = changes.get("max-num-batched-tokens", server.max_num_batched_tokens)
        if None in parts or budget > max(self._most_budget, server.max_num_batched_tokens):
            return None
        if self._kind == "flat":
            return 0.0
        sequences = changes.get("max-num-seqs", server.max_num_seqs)
        batch = min(sequences, space.clients / server.data_parallel)
        drafts = changes.get("speculative-config.num_speculative_tokens", server.draft_tokens)
        tokens = (1 - self._accepted ** (drafts + 1)) / (1 + self._draft_cost * drafts)
        has_sizes = any("capture" in name or name == "max-num-seqs" for name in changes)
        has_mode = any(name in ("enforce-eager", "optimization-level") for name in changes)
        has_graph = (
            has_mode
            if server.graph_mode in ("NONE", "PIECEWISE")
            else has_sizes or batch <= server.largest_captured_batch
        )
        is_xlite = any("xlite" in name for name in changes)  # it needs no graphs of vLLM's
        return (
            sum(each or 0 for each in parts)
            + math.log(tokens * batch / (1 + batch / self._half_batch))
            - self._bend * (math.log(budget) - self._best_budget) ** 2
            - self._cliff * (not has_graph and not is_xlite)
        )

    def read(self, tiling: Tiling) -> float | None:
        speed = self.speed(tiling)
        return None if speed is None else speed + self.noise.gauss(0, _NOISE)

    def run(self, run: Run) -> Reading:
        if (speed := self.read(run.tiling)) is None:
            raise RunFailedError("failed to start")
        return Reading(1000 * math.exp(-speed))


def ours(space: Space, server: MadeUpServer, seed: int) -> Tiling:
    device = Device("made up", ())
    runs = Runs(server, device, most_runs=USUAL_STARTS, seed=seed)
    return Search(space, runs, lambda: USUAL_STARTS - device.runs).outcome().winner.tiling


class _Peer:
    """Its first start is the script as it is. A repeat is free, and it confirms nothing."""

    def __init__(self, space: Space, server: MadeUpServer) -> None:
        self._server, self.seen = server, dict[Tiling, float]()
        self.sizes = [len(each.values) for each in space.template.parameters]
        self.failed = -math.inf  # until the script's own speed is known
        self.failed = self.speed(space.template.default_tiling()) - 1

    @property
    def is_spent(self) -> bool:
        return len(self.seen) >= _PEER_STARTS

    def speed(self, tiling: Tiling) -> float:
        if tiling not in self.seen and not self.is_spent:
            speed = self._server.read(tiling)
            self.seen[tiling] = self.failed if speed is None else speed
        return self.seen.get(tiling, self.failed)

    @property
    def best(self) -> Tiling:
        return max(self.seen, key=self.seen.__getitem__)


def tpe(space: Space, server: MadeUpServer, seed: int) -> Tiling:
    peer, sampler = _Peer(space, server), optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial({str(at): 0 for at in range(len(peer.sizes))})
    while not peer.is_spent and len(study.get_trials(deepcopy=False)) < 2 * _PEER_STARTS:
        trial = study.ask()
        point = [trial.suggest_categorical(str(at), range(n)) for at, n in enumerate(peer.sizes)]
        study.tell(trial, peer.speed(tuple(point)))
    return peer.best


def swarm(space: Space, server: MadeUpServer, seed: int) -> Tiling:
    """Eight particles, as OptiX has, with Clerc and Kennedy's constants."""
    peer, draw = _Peer(space, server), np.random.default_rng(seed).random
    sizes = np.array(peer.sizes)
    places, moves = draw((8, len(sizes))) * sizes, (draw((8, len(sizes))) - 0.5) * sizes
    own_places, own_speeds = places.copy(), np.full(8, -np.inf)
    for _ in range(20):
        speeds = np.array([peer.speed(tuple(map(int, each))) for each in places])
        own_places[speeds > own_speeds] = places[speeds > own_speeds]
        own_speeds = np.maximum(speeds, own_speeds)
        pulls = [own_places - places, own_places[own_speeds.argmax()] - places]
        moves = 0.73 * moves + 1.5 * sum(draw(places.shape) * each for each in pulls)
        places = (places + moves).clip(0, sizes - 1e-9)
    return peer.best


Method = Callable[[Space, MadeUpServer, int], Tiling]


def gains(method: Method, spaces: list[Space], seeds: range, kind: str) -> list[float]:
    """Returns the logarithm of the true gain of each server's winner."""
    found = []
    for space in spaces:
        for seed in seeds:
            server = MadeUpServer(space, seed, kind)
            winner, baseline = method(space, server, seed), space.template.default_tiling()
            found.append((server.speed(winner) or 0) - (server.speed(baseline) or 0))
    return found


def beside_peers() -> Iterator[Row]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    developed, held_out = [*map(Space, DEVELOPED)], [*map(Space, HELD_OUT)]
    for name, spaces, seeds, kind in (
        ("developed on", developed, range(15), "usual"),
        ("held out", held_out, range(1000, 1015), "usual"),
        ("held out and contrary", held_out, range(2000, 2015), "contrary"),
    ):
        own = gains(ours, spaces, seeds, kind)
        for label, peer in (("TPE", tpe), ("a particle swarm", swarm)):
            theirs = gains(peer, spaces, seeds, kind)
            error = stdev(a - b for a, b in zip(own, theirs, strict=True)) / math.sqrt(len(own))
            yield Row(
                f"Gain of 16 starts over that of {label} in 32, on servers {name}",
                f"{math.exp(fmean(own)):.3f}x / {math.exp(fmean(theirs)):.3f}x, ± {error:.3f}",
                math.exp(fmean(own) - fmean(theirs)),
                at_least=1,
            )


def false_winners() -> Iterator[Row]:
    spaces, seeds = [*map(Space, HELD_OUT)], range(3000, 3250)
    wins = sum(
        any(ours(space, MadeUpServer(space, 4 * seed + at, "flat"), 4 * seed + at))
        for at, space in enumerate(spaces)
        for seed in seeds
    )
    tunes = len(spaces) * len(seeds)
    what = "Tunes of a server where nothing gains that name a winner, %"
    yield Row(what, f"{wins} of {tunes:,}", 100 * wins / tunes, at_most=1.5)
