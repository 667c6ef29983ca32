"""Write examples/traffic.csv: made-up requests, in equal parts like four published traces."""

import random
from pathlib import Path

# The mean and the deviation of the logarithm of a prompt's length, and then of an output's.
STATISTICS = {
    "Azure, conversations": ((6.707, 0.935), (5.230, 0.917)),
    "Azure, code": ((7.006, 1.329), (2.767, 0.853)),
    "Mooncake, conversations": ((8.848, 1.217), (5.358, 1.369)),
    "Mooncake, synthetic": ((7.557, 2.862), (4.158, 1.789)),
}
REQUESTS_OF_EACH = 250
LONGEST_REQUEST = 40_960  # the example model's context
LONGEST_OUTPUT = 2_000  # of any of the traces


def traffic_text() -> str:
    generator, lines = random.Random(0), ["ContextTokens,GeneratedTokens"]
    for statistics in [*STATISTICS.values()] * REQUESTS_OF_EACH:
        prompt = output = LONGEST_REQUEST
        while prompt + output > LONGEST_REQUEST or output > LONGEST_OUTPUT:
            prompt, output = (1 + int(generator.lognormvariate(*each)) for each in statistics)
        lines.append(f"{prompt},{output}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "examples/traffic.csv").write_text(traffic_text())
