"""One run of a sweep: it starts or resumes, trains, and is scored. Under a launcher, this module is its process."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unilab.cli.arguments import read_settings
from unilab.cli.messages import plain_messages
from unilab.cli.progress import train_with_progress
from unilab.common.quiet import quiet_log
from unilab.config.configurable import plain_settings
from unilab.config.learner_settings import plain_learner
from unilab.config.validation import plain
from unilab.errors import ConfigError, UnilabError

if TYPE_CHECKING:
    from unilab.learning.evaluate import Score
    from unilab.learning.plan import Plan
    from unilab.learning.runs.checkpoint import Checkpoint


@dataclasses.dataclass
class Job:
    words: list[str]
    run_dir: str | None
    config_dir: str | None

    def run(self, requests: list[str], plan: "Plan | None" = None) -> dict[str, Any]:
        """Its entry in the sweep's `--json`. Whatever goes wrong is its "error". `requests` gathers reasons to stop."""
        from unilab.learning.plan import plan_training

        result: dict[str, Any] = {"settings": self.words}
        try:
            plan = plan or plan_training(*read_settings(self.words), self.config_dir)
            plan.cfg.run_dir, plan.sweep_key = self.run_dir, _digest(plan)
            require_own_folder(plan)
            result |= _train_or_resume(plan, requests) | {"mean_return": None}
            if not was_interrupted(result) and os.getenv("RANK", "0") == "0":
                result |= score_of(Path(result["run_dir"]), plan)
        except Exception as error:
            is_ours = isinstance(error, UnilabError)
            print(f"error: {error}" if is_ours else traceback.format_exc(), file=sys.stderr)
            result["error"] = str(error) if is_ours else f"{type(error).__name__}: {error}"
        return result


def score_of(run: Path, plan: "Plan", stage_of: Path | None = None) -> "Score":
    from unilab.learning.compare import SEED
    from unilab.learning.evaluate import score_run

    env = {"seed": SEED, "backend": plan.cfg.env.backend, "device": plan.cfg.env.device}
    plan.trust_its_code()
    with quiet_log("unilab", below=logging.WARNING):
        return score_run(run, plan.cfg.eval_episodes, None, None, env, stage_of)


def require_own_folder(plan: "Plan") -> None:
    """A sweep continues only with the runs that it started."""
    from unilab.learning.likeness import has_model_of

    if plan.cfg.resume or not (saved := _latest_checkpoint(plan)):
        return
    problem = "other settings or code" if saved.run.get("sweep_key") != _digest(plan) else None
    if not problem and not has_model_of(saved, plan.cfg):
        problem = "another model than its files give now"
    if problem:
        raise ConfigError(
            f"{saved.path.parent} holds a run with {problem}, and a run never overwrites. To resume that "
            "sweep, give its command and its files unchanged; for a new one, choose another run_dir."
        )


def was_interrupted(result: dict[str, Any]) -> bool:
    return bool(result.get("stopped_by", "").startswith("SIG"))


def _latest_checkpoint(plan: "Plan") -> "Checkpoint | None":
    from unilab.learning.runs.checkpoint import checkpoints_in, open_checkpoint

    folder = Path(plan.cfg.run_dir or "").expanduser()
    return open_checkpoint(folder) if plan.cfg.run_dir and folder.is_dir() and checkpoints_in(folder) else None


def _digest(plan: "Plan") -> str:
    """Of all that makes it this run. How long it trains, and where, may change."""
    cfg, of_the_machine = plan.cfg, {"backend": None, "device": None, "num_threads": None}
    parts = {"task": plain_settings(cfg.task), "algo": plain_learner(cfg.algo), "env": vars(cfg.env) | of_the_machine}
    settings = json.dumps(plain(vars(cfg) | parts | {"iterations": None, "run_dir": None}, "the config"))
    return hashlib.sha256(b"\0".join([settings.encode(), *(x.code or b"" for x in plan.sources.values())])).hexdigest()


def _train_or_resume(plan: "Plan", requests: list[str]) -> dict[str, Any]:
    from unilab.learning.plan import plan_training

    cfg, saved = plan.cfg, _latest_checkpoint(plan)
    if saved and saved.run.get("sweep_key") == plan.sweep_key:
        folder = saved.path.parent
        seconds = saved.history[-1].get("seconds", 0.0) if saved.history else 0.0
        iterations = saved.config["iterations"] if cfg.iterations is None else cfg.iterations
        if saved.iteration == iterations or saved.run.get("stopped_by") == "max_seconds":
            print(f"{folder} is already trained.")
            counts = {"iteration": saved.iteration, "env_steps": saved.env_steps, "seconds": seconds}
            return {"run_dir": str(folder), **counts, "stopped_by": saved.run.get("stopped_by") or "iterations"}
        left = cfg.max_seconds and (cfg.max_seconds if cfg.resume else max(cfg.max_seconds - seconds, 1e-3))
        here = {key: getattr(cfg.env, key) for key in ("backend", "device", "graphs", "num_threads")}
        given = {"resume": str(folder), "iterations": iterations, "max_seconds": left, "env": here}
        plan.trust_its_code()
        plan = plan_training(None, given)
    return train_with_progress(plan, requests)


def _main(job: str, result_file: str) -> None:
    """It stops with a checkpoint when its input closes, as it also does if the launcher's job is killed."""
    requests: list[str] = []

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        requests.append("SIGTERM")

    threading.Thread(target=watch, daemon=True).start()
    if hasattr(signal, "SIGUSR2"):  # Slurm's warning is for submitit, in the process above
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    with plain_messages(logging.INFO), contextlib.redirect_stdout(sys.stderr):
        Path(result_file).write_text(json.dumps(Job(**json.loads(job)).run(requests)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
