"""Regenerate the figures in this directory: all of them, or those that are named on the command line.

report.png requires Chromium.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from diagrams import draw_call_path, draw_layouts
from PIL import Image

from softwarp_harness.benchmarking.runs import Run
from softwarp_harness.qualifying.case_order import list_headline_cases
from softwarp_harness.report.charts import save_headline_chart

FIGURE_DIRECTORY = Path(__file__).resolve().parent
ROOT = FIGURE_DIRECTORY.parents[1]
RUN_FILE = ROOT / "benchmarks/runs/h200.json"


def draw_headline(path: Path) -> None:
    cases = list_headline_cases()
    measurements = Run.load(RUN_FILE).measurements
    save_headline_chart([measurement for measurement in measurements if measurement.case in cases], path)


def capture_report(path: Path) -> None:
    with TemporaryDirectory() as directory:
        page = Path(directory, "report.html")
        subprocess.run([sys.executable, "-m", "softwarp_harness", "report", RUN_FILE, "--output", page], check=True)
        # Chromium's sandbox is unavailable to root, as in most containers. The page is local and has no scripts.
        options = "--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1100,1265"
        subprocess.run(["chromium", *options, f"--screenshot={path}", page.as_uri()], check=True, capture_output=True)
    save_with_palette(path, path)


def plot_example(path: Path) -> None:
    with TemporaryDirectory() as directory:
        subprocess.run([sys.executable, ROOT / "examples/vanishing_gradients.py"], cwd=directory, check=True)
        save_with_palette(Path(directory, "vanishing_gradients.png"), path)


def save_with_palette(source: Path, destination: Path) -> None:
    """Convert a PNG file to 256 colors, which reduces its size to about a third."""
    with Image.open(source) as image:
        image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1).save(destination, optimize=True)


GENERATORS = {
    "layouts.svg": draw_layouts,
    "call_path.svg": draw_call_path,
    "headline.svg": draw_headline,
    "report.png": capture_report,
    "example.png": plot_example,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or GENERATORS:
        GENERATORS[name](FIGURE_DIRECTORY / name)
