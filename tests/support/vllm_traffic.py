"""What both tests of the vLLM plugin share: a model's settings, and requests that come and go."""

import random
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace

PAGE, MOST_TOKENS, VOCABULARY = 128, 16_384, 1000


def model_config(**changes):
    """A rank of 28/4 heads, on which seats repeat every six positions of a 910B2."""
    settings = {
        "use_mla": False,
        "is_hybrid": False,
        "is_attention_free": False,
        "is_encoder_decoder": False,
        "runner_type": "generate",
        "dtype": "torch.bfloat16",
        "get_sliding_window": lambda: None,
        "get_head_size": lambda: 128,
        "get_num_attention_heads": lambda parallel: 56 // parallel.tensor_parallel_size,
        "get_num_kv_heads": lambda parallel: 8 // parallel.tensor_parallel_size,
        "get_num_layers": lambda parallel: 28,
    }
    return SimpleNamespace(**settings | changes)


def install_metadata(folder, name, version):
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@dataclass
class Request:
    number: int
    tokens: list[int]
    prompt_tokens: int
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    new_pages: list[int] = field(default_factory=list)

    @property
    def name(self):
        return f"request {self.number}"

    @property
    def is_decode(self):
        return self.computed >= self.prompt_tokens


class Traffic:
    """Continuous batching with chunked prefill. The load rises and falls, and some steps pause."""

    def __init__(self, seed, most_requests):
        self.random, self.most_requests = random.Random(seed), most_requests
        self.running: dict[str, Request] = {}
        self._numbers, self._pages = count(), count(1)

    def steps(self, steps):
        """The names that finished, the new requests, and the tokens of each scheduled one."""
        draw, running = self.random, self.running
        for step in range(steps):
            finished = {
                name
                for name, each in running.items()
                if draw.random() < 1 / 300 or len(each.tokens) > MOST_TOKENS - 8
            }
            for name in finished:
                del running[name]
            wanted = self.most_requests - self.most_requests // 2 * (step // 500 % 2)
            new = [self._arrival() for _ in range(min(wanted - len(running), 4))]
            tokens = {
                name: min(len(each.tokens) - each.computed, 2048)
                for name, each in running.items()
                if not each.is_decode or draw.random() > 0.0005
            }
            for name, scheduled in tokens.items():
                each = running[name]
                missing = -(-(each.computed + scheduled) // PAGE) - len(each.pages)
                each.new_pages = [next(self._pages) for _ in range(missing)]
                each.pages += each.new_pages
            yield finished, new, dict(tokens)
            for name, scheduled in tokens.items():
                each = running[name]
                each.computed += scheduled
                if each.is_decode:
                    each.tokens.append(draw.randrange(VOCABULARY))

    def _arrival(self):
        length = min(int(self.random.lognormvariate(8, 0.9)) + 1, MOST_TOKENS - 2000)
        request = Request(
            next(self._numbers), self.random.choices(range(VOCABULARY), k=length), length
        )
        self.running[request.name] = request
        return request

    def busiest_seat(self, names):
        """The keys of the decodes on it, in round-robin."""
        keys = [self.running[name].computed * self.running[name].is_decode for name in names]
        return max(sum(keys[seat::6]) for seat in range(6))
