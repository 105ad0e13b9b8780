"""Released task files, and the copies of them in users' runs, import the types of their settings from here."""

from unilab.config.env import Checked, Count, EnvCfg, Pattern, Positive, Randomize, Range, env_backend_kwargs

__all__ = ["Checked", "Count", "EnvCfg", "Pattern", "Positive", "Randomize", "Range", "env_backend_kwargs"]
