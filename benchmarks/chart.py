"""The README's chart."""

import os

from matplotlib.figure import Figure


def draw(seconds: dict[str, float], path: str) -> None:
    figure = Figure(figsize=(8, 2.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    colours = ["#0b6bcb" if name.startswith("datakit") else "#a9b1bb" for name in seconds]
    axes.bar_label(axes.barh(list(seconds), list(seconds.values()), color=colours), fmt="%.1f s", padding=4)
    axes.invert_yaxis()
    axes.set_title(f"Java sources to tokens on {len(os.sched_getaffinity(0))} cores, whole process", loc="left")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelbottom=False)
    axes.margins(x=0.1)
    figure.savefig(path)
