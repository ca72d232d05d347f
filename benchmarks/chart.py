"""Draw the README's chart from the tables of docs/benchmarks.md: `python -m benchmarks.chart`."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
BARS = {  # the start of a table's row, and the number of the cell with the multiple
    "float32, 124M": ("float32", 3),
    "bf16, 124M": ("bf16 weights and state", 3),
    "bf16 with 8-bit state, 124M": ("bf16 weights, 8-bit state", 3),
    "clip and step, 35M": ("clip and step, 35M", 4),
    "small MLP": ("784-256-128-10 MLP", 4),
    "LoRA, 96 tensors": ("LoRA: 96 tensors of 8×768", 4),
    "1,000 small tensors": ("1,000 tensors of 256", 4),
    "LoRA in 96 groups": ("LoRA in 96 groups", 4),
}


def main():
    lines = (DOCS / "benchmarks.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines if line[:1] == "|"]
    values = [next(float(row[at]) for row in rows if row[0] == name) for name, at in BARS.values()]
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(BARS), values), fmt="%.1f×", padding=3)
    axes.axvline(1, color="0.2", linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed of a step, as a multiple of torch's fused float32 AdamW (dashed)")
    figure.savefig(DOCS / "images/speed.png", dpi=100)


if __name__ == "__main__":
    main()
