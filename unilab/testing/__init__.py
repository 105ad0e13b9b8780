"""For authors of backends: a test of the `Backend` contract."""

from unilab.testing.backend_contract import check_backend

__all__ = ["check_backend"]
