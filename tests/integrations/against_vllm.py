"""The plugin in real servers on the CPU. `make test-vllm` runs this file."""

from support.vllm_server import Server, requests, tiny_model


def test_short_a_server_answers_alike_at_any_load(tmp_path):
    with Server(tiny_model(), tmp_path / "log") as server:
        assert server.replay(requests(16)) == server.replay(requests(16), clients=2)
