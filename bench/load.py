"""`python -m bench.load` is `llama-gateway bench`."""

import sys

from llama_gateway.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "bench")
    sys.exit(main())
