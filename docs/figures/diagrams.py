"""These functions draw the schematic figures. Coordinates are in pixels from the top left corner."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from xml.etree.ElementTree import Element, SubElement, tostring

THREAD_COLORS = "#a6cbf5", "#f9cf9c", "#a9e0c3", "#d9c2f0"
INK = "#1a2130"
GRAY = "#5f6879"
PANEL = "#f1f3f7"


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        size = {"width": str(width), "viewBox": f"0 0 {width} {height}", "font-family": "Helvetica, Arial, sans-serif"}
        self.root = Element("svg", size, xmlns="http://www.w3.org/2000/svg")
        self.draw_box(0, 0, width, height, "white", outline="none")  # The text stays legible on a dark page.

    def draw_box(self, x: float, y: float, width: float, height: float, color: str, outline: str = GRAY) -> None:
        SubElement(self.root, "path", d=f"M{x:g} {y:g}h{width:g}v{height:g}h{-width:g}z", fill=color, stroke=outline)

    def draw_text(self, x: float, y: float, text: str, anchor: str = "start", is_title: bool = False) -> None:
        style = (
            {"font-size": "14", "font-weight": "bold", "fill": INK} if is_title else {"font-size": "12", "fill": INK}
        )
        for k, line in enumerate(text.splitlines()):
            SubElement(self.root, "text", style | {"text-anchor": anchor}, x=f"{x:g}", y=f"{y + 16 * k:g}").text = line

    def draw_arrow(self, x: float, y: float, dx: float, dy: float) -> None:
        """Draw a horizontal or vertical arrow from `(x, y)` to `(x + dx, y + dy)`."""
        u, v = (4 * delta / abs(dx + dy) for delta in (dx, dy))
        head = f"l{-2 * u + v:g} {-2 * v + u:g}l{-2 * v:g} {-2 * u:g}z"
        SubElement(self.root, "path", d=f"M{x:g} {y:g}l{dx:g} {dy:g}m0 0{head}", fill=GRAY, stroke=GRAY)

    def draw_cells(self, x: float, y: float, width: float, threads: Sequence[int]) -> None:
        """Draw adjacent cells of `width`, each with the number and the color of its thread."""
        for k, thread in enumerate(threads):
            self.draw_box(x + k * width, y, width, 18, THREAD_COLORS[thread % 4], outline="white")
            self.draw_text(x + (k + 0.5) * width, y + 13, str(thread), "middle")

    def draw_span(self, x: float, y: float, width: float, label: str) -> None:
        """Draw a labeled bracket below the cells that it groups."""
        SubElement(self.root, "path", d=f"M{x + 2:g} {y + 2:g}v5h{width - 4:g}v-5", fill="none", stroke=GRAY)
        self.draw_text(x + width / 2, y + 21, label, "middle")

    def save_svg(self, path: Path) -> None:
        path.write_text(tostring(self.root, "unicode") + "\n", encoding="utf-8")


def draw_layouts(path: Path) -> None:
    canvas = Canvas(880, 680)
    left = 284  # of the rows, which are 576 pixels wide

    def draw_heading(y: int, title: str, description: str) -> None:
        canvas.draw_box(10, y - 22, 860, 1, "#e1e5ec", outline="none")
        canvas.draw_text(16, y, title, is_title=True)
        canvas.draw_text(16, y + 19, fill(description, 38))

    canvas.draw_text(16, 26, "One row", is_title=True)
    canvas.draw_text(16, 45, "Each cell shows its thread's number.\nBlocks have four threads here.")
    canvas.draw_cells(left, 16, 12, [0, 1])
    canvas.draw_cells(left + 24, 16, 48, [k % 4 for k in range(11)])
    canvas.draw_cells(left + 552, 16, 12, [2, 3])
    for x, width, label in (0, 24, "head"), (24, 528, "aligned 16-byte vectors, round-robin"), (552, 24, "tail"):
        canvas.draw_span(left + x, 34, width, label)

    draw_heading(104, "shared_tile", "Short rows are staged in shared memory. A few lanes process each.")
    for k in range(2):
        canvas.draw_text(left + 288 * k + 144, 104, f"row {k}", "middle")
        canvas.draw_cells(left + 288 * k + 2, 110, 284 / 6, [2 * k + column % 2 for column in range(6)])
    canvas.draw_span(left, 128, 576, "the tile of one block")

    draw_heading(196, "register", "A few lanes, a warp, a block or a cluster hold the row in registers.")
    canvas.draw_cells(left, 186, 36, [k % 8 for k in range(16)])
    for k in range(4):
        canvas.draw_span(left + 144 * k, 204, 144, f"block {k % 2}")
    canvas.draw_span(left, 230, 576, "one row in one cluster, whose blocks exchange their states through shared memory")

    draw_heading(298, "packed_register", "A long row is cached in its storage dtype, and upcast in chunks.")
    canvas.draw_cells(left, 288, 24, [k % 4 for k in range(24)])
    for k, label in enumerate(["chunk 0: cached", "chunk 1: cached", "the rest: read twice"]):
        canvas.draw_span(left + 192 * k, 306, 192, label)
    canvas.draw_span(left, 332, 576, "one row in one block or cluster")

    draw_heading(400, "split", "Several blocks share a very long row, in two launches.")
    canvas.draw_cells(left, 390, 24, [k % 4 for k in range(24)])
    for k in range(3):
        canvas.draw_span(left + 192 * k, 408, 192, f"block {k}")
        canvas.draw_arrow(left + 192 * k + 96, 434, 0, 16)
    canvas.draw_box(left, 451, 576, 24, PANEL)
    canvas.draw_text(
        left + 288, 467, "Launch 1 stores a state per segment. Launch 2 combines them and writes the results.", "middle"
    )

    draw_heading(514, "elementwise", "A block takes a strip of several rows, so it reads its bias once.")
    for k in range(3):
        for row in range(2):
            canvas.draw_cells(left + 192 * k + 2, 504 + 18 * row, 47, range(4))
        canvas.draw_span(left + 192 * k, 540, 192, f"block {k}")

    draw_heading(606, "column_major", "Along a strided axis, adjacent threads take adjacent rows.")
    canvas.draw_cells(left, 596, 36, [k % 4 for k in range(16)])
    for k in range(4):
        canvas.draw_span(left + 144 * k, 614, 144, f"column {k}, rows 0-3")
    canvas.draw_span(left, 640, 576, "memory order, in shared_tile, register or split")
    canvas.save_svg(path)


def draw_call_path(path: Path) -> None:
    canvas = Canvas(874, 318)

    def draw_step(column: int, row: int, title: str, description: str, color: str = PANEL) -> None:
        x = 12 + 174 * column
        y = 12 + 112 * row
        canvas.draw_box(x, y, 154, 70, color)
        canvas.draw_text(x + 77, y + 21, title, "middle", is_title=True)
        canvas.draw_text(x + 77, y + 41, description, "middle")

    def draw_branch(column: int, row: int, label: str) -> None:
        canvas.draw_arrow(40 + 174 * column, 82 + 112 * row, 0, 41)
        canvas.draw_text(48 + 174 * column, 107 + 112 * row, label)

    cached_path = [
        ("api/, torch/, nn/", "the public functions\nand PyTorch operators"),
        ("runtime/execute", "separates arrays\nfrom options"),
        ("runtime/dispatch", "looks up the plan by\nshapes, strides, dtypes"),
        ("runtime/launcher", "packs the addresses\nand launches"),
        ("GPU", "runs one operation\non one layout"),
    ]
    for column, (title, description) in enumerate(cached_path):
        draw_step(column, 0, title, description, THREAD_COLORS[0])
        if column:
            canvas.draw_arrow(174 * column - 8, 47, 19, 0)
    draw_branch(1, 0, "no GPU")
    draw_step(1, 1, "simulator/", "runs the kernels\nas Python")
    draw_branch(2, 0, "no cached plan")
    draw_step(2, 1, "planning/", "checks the arguments\nand selects a layout")
    draw_branch(3, 0, "kernel not loaded")
    draw_step(3, 1, "runtime/cubins", "reads the kernel from\nthe disk cache")
    draw_branch(3, 1, "no cached cubin")
    draw_step(3, 2, "device/", "builds the kernel and\ncompiles it with Numba")
    canvas.draw_text(12, 300, "A repeated call runs only the steps of the top row.")
    canvas.save_svg(path)
