"""The solver settings with which any robot is simulated fast."""

import mujoco


def set_solver(spec: mujoco.MjSpec, stiff: bool, only_integrator: bool = False) -> list[str]:
    """Apply fast settings, and say which of the model's they replace."""
    integrators = mujoco.mjtIntegrator
    settings = {
        # `discrete` is implicit in stiffness too, which springs and closed chains need at a long step.
        "integrator": integrators.mjINT_DISCRETE if stiff else integrators.mjINT_IMPLICITFAST,
        "solver": mujoco.mjtSolver.mjSOL_NEWTON,
        "cone": mujoco.mjtCone.mjCONE_PYRAMIDAL,
        "impratio": 1.0,
        "iterations": 10,
        "ls_iterations": 20,
        "tolerance": 1e-6,
        "noslip_iterations": 0,
    }
    changes = []
    for name, value in [("integrator", settings["integrator"])] if only_integrator else settings.items():
        if (old := type(value)(getattr(spec.option, name))) != value:
            changes.append(f"{name} {_label(old)} -> {_label(value)}")
            setattr(spec.option, name, value)
    return changes


def _label(value: object) -> str:
    return value.name.partition("_")[2].lower() if hasattr(value, "name") else f"{value:g}"
