"""The training steps of whole models as a bar chart. It needs Matplotlib."""

from pathlib import Path

_BARS = {"step": "exact-qat", "torch.ao": "torch.ao", "Brevitas": "Brevitas"}


def plot(rows: list[dict[str, object]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["threads"] == rows[0]["threads"]]
    figure = Figure((7, 2.8), layout="constrained")
    axes = figure.subplots()
    for number, (column, label) in enumerate(_BARS.items()):
        medians = [float(str(row[column] or "nan").split()[0]) for row in rows]
        places = [index + 0.28 * (number - 1) for index in range(len(rows))]
        axes.bar_label(axes.bar(places, medians, 0.26, label=label), fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_xticks(range(len(rows)), [str(row["model"]) for row in rows])
    axes.set_ylabel("Step time over float's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
