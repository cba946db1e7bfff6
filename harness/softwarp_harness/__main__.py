"""`python -m softwarp_harness` is the `softwarp` command, where that is not installed."""

from softwarp_harness.cli import app

if __name__ == "__main__":
    app(prog_name="softwarp")
