"""Prefill and decode of a Qwen3.5 with random Q4_0 weights, against llama-server on the same file.

python benchmarks/compare_hybrid.py dense|moe FOLDER [flags of compare_servers.py]

random_gguf.py has the sizes. The file is built in FOLDER unless it is there already.
"""

import sys
from pathlib import Path

from compare_servers import main, run
from random_gguf import MODELS, build


def compare(kind: str, folder: str, *flags: str) -> bool | None:
    if not (path := Path(folder) / f"hybrid-{kind}.gguf").exists():
        build(path, MODELS[kind])
    return main([str(path), "--peers=llama-server", "--measures=prefill,decode", "--threads=2", *flags])


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("dense", "moe") or sys.argv[2].startswith("-"):
        sys.exit(__doc__)
    run(lambda: compare(*sys.argv[1:]))
