"""python quick_vllm.py serve MODEL FLAGS...: a stand-in for `vllm serve` that starts at once.

It runs --max-num-seqs requests at a time, and a token takes longer in a larger batch. FAULT names
a way to fail. Each start adds a line to the file STARTS. Like vLLM, it has an engine process that
outlives a killed front end, and it exits with 0 when that engine dies.
"""

import argparse
import json
import os
import signal
import sys
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int)
parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
parser.add_argument("--max-num-seqs", type=int, default=256)
flags, _ = parser.parse_known_args()
fault = os.environ.get("FAULT", "")
step_seconds = float(os.environ.get("STEP_MS", "10")) / 1000
seats, served = threading.Semaphore(flags.max_num_seqs), []
assert flags.host == "127.0.0.1"

if not (engine := os.fork()):
    os.setsid()
    if fault == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)
    os._exit(0)
with Path(os.environ["STARTS"]).open("a") as starts:
    seen = {"pids": [os.getpid(), engine], "words": sys.argv[1:], "environment": dict(os.environ)}
    print(json.dumps(seen | {"port": flags.port, "folder": str(Path.cwd())}), file=starts)
if fault in ("start", "memory"):
    said = {"start": "ValueError: no such backend", "memory": "RuntimeError: NPU out of memory."}
    print(f"(EngineCore pid=7) ERROR 01-01 [core.py:1] {said[fault]}")
    sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
if fault == "never-ready":
    time.sleep(600)


class Handler(BaseHTTPRequestHandler):
    def begin(self, status=200):
        is_ours = self.headers["Authorization"] == f"Bearer {flags.api_key}"
        self.send_response(status if is_ours or not self.path.startswith("/v1") else 401)
        self.end_headers()

    def do_GET(self):
        self.begin()
        self.wfile.write(b'{"data": [{"id": "quick"}]}')

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        served.append(asked)
        is_due = len(served) == 6
        self.begin(500 if is_due and fault == "request" else 200)
        if is_due and fault == "die":
            print("RuntimeError: ACL stream synchronize failed", flush=True)
            os._exit(0)
        if is_due and fault == "stream":
            self.wfile.write(b'data: {"error": {"message": "EngineCore had an issue"}}\n\n')
            return
        seed = zlib.crc32(bytes(str(asked["prompt"]), "ascii"))
        seed += fault == "collapse" or (fault == "rounding" and seed % 3 == 0)
        with seats:
            for position in range(asked["max_tokens"] - (is_due and fault == "short")):
                slowdown = 1 + min(flags.max_num_seqs, 8) / 8
                time.sleep(600 if is_due and fault == "hang" else step_seconds * slowdown)
                chunk = {"choices": [{"text": "x", "token_ids": [(seed + position) % 50_000]}]}
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer((flags.host, flags.port), Handler).serve_forever()
