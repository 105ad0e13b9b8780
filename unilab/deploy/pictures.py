"""The pictures of a robustness report and of a fit."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from unilab.common.files import write_file
from unilab.deploy.robustness import Report
from unilab.deploy.stresses import STRESSES


def draw_report(report: Report, path: Path) -> None:
    nominal, *conditions = report["conditions"]
    names, margins = list(dict.fromkeys(x["name"] for x in conditions)), report["margins"]
    figure = Figure(figsize=(max(2.1 * len(names), 0.45 * len(margins)), 8), layout="constrained")
    sweeps, joints = figure.subfigures(2, squeeze=False)[:, 0]
    rows = sweeps.subplots(2, len(names), sharex="col", sharey="row", squeeze=False)
    shown = "success" if "success" in nominal["metrics"] else "terminated"
    for name, (top, bottom) in zip(names, rows.T, strict=True):
        own = [x for x in conditions if x["name"] == name]
        labels = ["none", *(STRESSES[name].label.format(x["value"]).split()[0] for x in own)]
        colors = ["gray", *("tab:red" if x["breaks"] else "tab:blue" for x in own)]
        top.bar(labels, [x["mean_return"] for x in (nominal, *own)], color=colors)
        bottom.bar(labels, [100 * x["metrics"][shown] for x in (nominal, *own)], color=colors)
        top.set_title(", ".join([name.replace("_", " "), *STRESSES[name].label.split()[1:]]))
        bottom.tick_params(labelsize=7)
    rows[0, 0].set_ylabel("mean return (red: it breaks)")
    rows[1, 0].set(ylabel=f"{shown}, %", ylim=(0, 100))
    torque, speed = joints.subplots(2, sharex=True)
    for axes, label, limit, keys in (
        (torque, "torque", "torque_limit", ("peak_torque", "rms_torque")),
        (speed, "speed", "speed_limit", ("peak_speed",)),
    ):
        for key in keys:
            axes.bar(range(len(margins)), _column(margins, key), label=key.replace("_", " "))
        if np.isfinite(limits := _column(margins, limit)).any():
            axes.plot(limits, "k_", markersize=18, label="limit")
        axes.set_ylabel(label)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    speed.set_xticks(range(len(margins)), list(margins), rotation=40, ha="right", parse_math=False)
    _save(figure, path)


def draw_fit(time: np.ndarray, curves: Mapping[str, np.ndarray], joints: Sequence[str], path: Path) -> None:
    """Each curve is (time, joints)."""
    figure = Figure(figsize=(11, 0.6 + 1.7 * len(joints)), layout="constrained")
    column = figure.subplots(len(joints), sharex=True, squeeze=False)[:, 0]
    styles = {
        "target": ("0.75", "-"),
        "logged": ("k", "-"),
        "before": ("tab:orange", "--"),
        "after": ("tab:blue", "--"),
    }
    for index, (axes, joint) in enumerate(zip(column, joints, strict=True)):
        for name, values in curves.items():
            axes.plot(time, values[:, index], color=styles[name][0], linestyle=styles[name][1], lw=1, label=name)
        axes.set_ylabel(joint, parse_math=False)
    column[0].legend(ncols=len(curves), loc="lower center", bbox_to_anchor=(0.5, 1))
    column[-1].set_xlabel("time, s, in a part of the logs that was not fitted")
    _save(figure, path)


def _column(rows: Mapping[str, Mapping[str, object]], key: str) -> np.ndarray:
    return np.array([row[key] for row in rows.values()], float)


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(data := io.BytesIO(), format="png", dpi=100)
    write_file(path, data.getvalue())
