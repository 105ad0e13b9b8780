"""Hands a sweep's jobs to one of Hydra's launcher plugins, which decides when and where each runs.

Each job trains in a process of its own. So it gets its own GPU, and a crash ends only that run.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import filelock
import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from unilab.cli.sweep_job import Job, was_interrupted
from unilab.common.cores import usable_cores
from unilab.common.signals import stop_requests
from unilab.common.subprocesses import module_command
from unilab.errors import ConfigError, TrainingError, missing_extra, one_line

_STOPPING = "Each run stops after its iteration, with a checkpoint. Press Ctrl-C again to quit now."
_NO_FILES = ("hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.sweep.subdir=.")
_TIME_LIMITS = 20  # that a run may reach on Slurm, and continue after


class Launcher:
    """`words` are Hydra's: `hydra/launcher=NAME` and `hydra.launcher.KEY=VALUE`."""

    def __init__(self, words: Sequence[str], config_dir: Path | None) -> None:
        self._words, self._config_dir = list(words), config_dir
        if os.getenv("WORLD_SIZE", "1") != "1":
            raise ConfigError(f"{words[0]} starts its own processes. Run it without torchrun.")
        for extra in ("joblib", "submitit"):
            is_named = any(word.startswith(f"hydra/launcher={extra}") for word in words)
            if is_named and not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.hydra_{extra}_launcher")):
                raise ConfigError(missing_extra(f"The {extra} launcher", extra, f"hydra-{extra}-launcher"))
        with self._hydra():
            self._cfg = hydra.compose(overrides=self._words, return_hydra_config=True).hydra.launcher
        self._kind = self._cfg["_target_"].rpartition(".")[2]
        self.is_remote = self._kind not in ("JoblibLauncher", "LocalLauncher", "BasicLauncher")
        if self._cfg.get("n_jobs") == 0 or self._cfg.get("nodes", 1) * self._cfg.get("tasks_per_node", 1) != 1:
            raise ConfigError(f"With {shlex.join(words)}, a run would not get one process. Drop that number.")

    @contextlib.contextmanager
    def _hydra(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as empty:
            try:
                with hydra.initialize_config_dir(str((self._config_dir or Path(empty)).resolve()), "unilab", "1.3"):
                    yield
            except (HydraException, OmegaConfBaseException) as error:
                reason = one_line(error).partition("Config search path")[0].strip()
                if "To append to your config" in reason:  # Hydra's advice, to add the key, would not help
                    reason = f"{reason.partition('To append')[0]}Name a hydra/launcher=, and use its own keys."
                raise ConfigError(f"Hydra cannot use {shlex.join(self._words)}: {reason}") from None

    def run(self, jobs: Sequence[Job], logs: Path, uses_gpus: bool) -> list[dict[str, Any]]:
        """The results of the jobs that ran, in order."""
        gpus = _visible_gpus() if uses_gpus and self._kind == "JoblibLauncher" else []
        at_once, settings = 1, list(self._words)
        if self._kind == "JoblibLauncher":
            wanted = self._cfg.n_jobs if self._cfg.n_jobs > 0 else (len(gpus) or usable_cores()) + 1 + self._cfg.n_jobs
            at_once = max(1, min(len(jobs), wanted))
            settings += [f"hydra.launcher.n_jobs={at_once}", "hydra.launcher.batch_size=1"]
        elif self._kind == "LocalLauncher":
            at_once = len(jobs)
        elif self._cfg.get("max_num_timeout") == 0 and not any("max_num_timeout" in word for word in settings):
            settings.append(f"hydra.launcher.max_num_timeout={_TIME_LIMITS}")
        folder = QuotedString(str(logs.resolve()).replace("${", r"\${"), Quote.single).with_quotes()
        settings += [*_NO_FILES, f"hydra.sweep.dir={folder}", f"+job=range({len(jobs)})"]
        print(f"Launching {len(jobs)} runs. Their logs are in {logs}.", flush=True)
        with contextlib.ExitStack() as stack:
            shared = None if self.is_remote else Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if shared:  # on a cluster, Ctrl-C ends only the waiting
                stack.enter_context(stop_requests(_STOPPING, [], then=(shared / "stop").touch))
            is_requeued = self._kind in ("LocalLauncher", "SlurmLauncher")
            supervisor = _Supervisor(jobs, logs.resolve(), Path.cwd(), shared, at_once, gpus, is_requeued, os.getpid())
            stack.enter_context(self._hydra())
            try:
                (batch,) = GlobalHydra.instance().hydra.multirun(None, supervisor, settings, False)  # type: ignore[union-attr]
            except (OSError, RuntimeError) as error:
                first_line = str(error).strip().partition("\n")[0]
                raise TrainingError(
                    f"The launcher failed: {first_line} See {logs}. Once its jobs have ended, "
                    f"give the same command with {shlex.quote(f'run_dir={logs.parent}')} to resume them."
                ) from None
        return [job.return_value for job in batch if job.return_value]


@dataclasses.dataclass
class _Supervisor:
    """What the launcher calls for each job. `shared` is a folder through which the jobs on one machine talk."""

    jobs: Sequence[Job]
    logs: Path
    working_folder: Path
    shared: Path | None
    at_once: int
    gpus: list[str]
    is_requeued: bool
    """Under submitit, where a SIGTERM only warns of a pre-emption: the job must not end until it is requeued."""
    launched_by: int

    def __call__(self, cfg: DictConfig) -> dict[str, Any] | None:
        job, log, result = self.jobs[cfg.job], self.logs / f"{cfg.job}.log", None
        if os.getpid() != self.launched_by:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # a worker that died of it would take the others with it
        try:
            with self._a_gpu() as gpu:
                while not self._must_stop() and (result is None or (self.is_requeued and was_interrupted(result))):
                    result = self._train(job, log, gpu)
        except (OSError, RuntimeError) as error:  # submitit raises if the job has run out of time for good
            result = {"settings": job.words, "error": f"{error} See {log}."}
        if result and not self.is_requeued:
            outcome = (
                f"failed (see {log})" if "error" in result else "stopped" if was_interrupted(result) else "is done"
            )
            os.write(2, f"Run {cfg.job + 1} of {len(self.jobs)} {outcome}: {shlex.join(job.words)}\n".encode())
        return result

    def _must_stop(self) -> bool:
        return bool(self.shared and (not self.shared.exists() or (self.shared / "stop").exists()))

    @contextlib.contextmanager
    def _a_gpu(self) -> Iterator[dict[str, str]]:
        """The environment variables that give this job the GPU of a free place."""
        if not (self.gpus and self.shared):
            yield {}
            return
        for place in itertools.count():
            lock = filelock.FileLock(self.shared / str(place), blocking=False)
            with contextlib.suppress(filelock.Timeout), lock:
                yield {"CUDA_VISIBLE_DEVICES": self.gpus[place % len(self.gpus)]}
                return

    def _train(self, job: Job, log: Path, gpu: dict[str, str]) -> dict[str, Any]:
        threads = str(max(1, usable_cores() // self.at_once))
        # The runs share the cores as torchrun's ranks do.
        variables = gpu | {"LOCAL_WORLD_SIZE": str(self.at_once), "OMP_NUM_THREADS": threads}
        with tempfile.TemporaryDirectory() as folder, log.open("ab") as output:
            result = Path(folder, "result.json")
            command, env = module_command("unilab.cli.sweep_job", json.dumps(vars(job)), str(result), **variables)
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            # Leaving this block, for whatever reason, closes the child's input and waits for its checkpoint.
            with subprocess.Popen(
                command, cwd=self.working_folder, env=env, start_new_session=True, **streams
            ) as child:
                while child.poll() is None and not self._must_stop():
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.wait(0.25)
            if result.exists():
                return dict(json.loads(result.read_bytes()))
        if child.returncode == -signal.SIGTERM:  # before it had anything to save
            return {"settings": job.words, "stopped_by": "SIGTERM"}
        how = signal.Signals(-child.returncode).name if child.returncode < 0 else f"exit status {child.returncode}"
        return {"settings": job.words, "error": f"Its process ended with {how}. See {log}."}


def _visible_gpus() -> list[str]:
    import torch

    listed, count = os.getenv("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]
