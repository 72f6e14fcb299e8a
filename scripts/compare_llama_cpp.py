"""Prefill and decode against llama-server alone: a short form of compare_servers.py, with the same flags.

python scripts/compare_llama_cpp.py MODEL FILE.gguf --llama-server PATH [flags for mlxserve serve]
"""

import sys

from compare_servers import main, run

if __name__ == "__main__":
    if len(sys.argv) < 3 or any(word.startswith("-") for word in sys.argv[1:3]):
        sys.exit(__doc__)
    model, gguf, *flags = sys.argv[1:]
    fixed = ["--peers=llama-server", "--measures=prefill,decode", "--threads=2", "--rounds=5"]
    run(lambda: main([model, "--gguf", gguf, *fixed, *flags]))
