"""`unilab compare`, and the table with which a sweep ends."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unilab.cli.arguments import RunCfg, command_settings
from unilab.cli.reports import table
from unilab.common.files import output_path
from unilab.common.quiet import quiet_log
from unilab.config.env import Count
from unilab.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass
class CompareCfg(RunCfg):
    episodes: Count = 100
    out: str = "compare.png"


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """A run that cannot be evaluated does not stop the rest."""
    paths = [word for word in args.runs if "=" not in word or Path(word).exists()]
    task, cfg = command_settings(CompareCfg, [word for word in args.runs if word not in paths])
    picture = output_path("out", cfg.out, ".png")
    if not paths:
        raise ConfigError(f"Only settings were given: {' '.join(args.runs)}. Name runs, or a sweep's folder, too.")
    from unilab.learning.compare import SEED, runs_in
    from unilab.learning.evaluate import score_run
    from unilab.learning.runs.trust import trusting

    scores, failed, env = dict[Path, Mapping[str, Any]](), [], {"seed": SEED} | cfg.env
    stages = stages_for(runs := runs_in(paths))
    for run in runs:
        log.info("Evaluating %s", run)
        try:
            with quiet_log("unilab", below=logging.WARNING), trusting(cfg.trust_code):
                scores[run] = score_run(run, cfg.episodes, cfg.task, task, env, stages.get(run))
        except Exception as error:  # a bug in one run's task, too
            failed.append((run, error))
    if not scores:
        raise failed[0][1]
    ranked = print_ranking(scores, picture, {"env": env, "task": cfg.task | ({"code": task} if task else {})})
    for run, failure in failed:
        log.warning("%s is left out. %s", run, failure)
    errors = [{"run": str(run), "error": str(failure)} for run, failure in failed]
    return {"runs": ranked, "plot": str(picture), "failed": errors, "ok": not failed}


def stages_for(runs: Sequence[Path]) -> dict[Path, Path]:
    from unilab.learning.likeness import common_stages

    stages = common_stages(runs)
    for latest in dict.fromkeys(stages.values()):
        log.info("Runs of the same task as %s are scored at the stage that its curriculum has reached.", latest)
    return stages


def print_ranking(
    scores: Mapping[Path, Mapping[str, Any]], picture: Path | None, evaluated_with: dict[str, Any]
) -> list[dict[str, Any]]:
    """Returns each run's score and the settings that differ, best first."""
    from unilab.learning.compare import as_words, draw_curves, side_by_side, warn_if_unlike

    runs = sorted(side_by_side(list(scores)), key=lambda x: -scores[x.run]["mean_return"])
    ranked = [{"run": str(x.run), **scores[x.run], "env_steps": x.env_steps, "settings": x.settings} for x in runs]
    metrics = [name for name in ranked[0]["metrics"] if all(name in row["metrics"] for row in ranked)]
    metrics = [name for name in metrics if name != "diverged" or any(row["metrics"][name] for row in ranked)]
    rows = [["", "run", "return", "length", *metrics, "env steps", "settings that differ"]]
    for rank, row in enumerate(ranked, 1):
        figures = [f"{row['mean_return']:.5g}", f"{row['mean_length']:.0f}"]
        figures += [*(f"{row['metrics'][name]:.3g}" for name in metrics), f"{row['env_steps']:,}"]
        rows.append([str(rank), row["run"], *figures, as_words(row["settings"])])
    table(rows, left=(1, len(rows[0]) - 1))
    warn_if_unlike(runs, evaluated_with)
    if picture:
        draw_curves(runs, picture)
        print(f"The learning curves are in {picture}.")
    return ranked
