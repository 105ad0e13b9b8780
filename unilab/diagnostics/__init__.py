"""Commands that say why a run is slow, unstable or will not start. docs/diagnostics.md describes them."""
