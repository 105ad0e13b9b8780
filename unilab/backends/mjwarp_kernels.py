"""The Warp kernels that flag faults next to the physics, inside its graphs."""

# mypy: disable-error-code="valid-type, index, attr-defined, arg-type, operator, misc"

import warp as wp
from mujoco_warp import OverflowType

from unilab.backends.base import MAX_STATE

wp.set_module_options({"enable_backward": False})

DEMAND_SIZE = 3  # peak contacts in all worlds, peak constraint rows in one, and the kinds of overflow seen

_BAD_ACCELERATION = int(OverflowType.BADQACC)
# Reaching the solver's iteration limit is a setting at work, not a loss of contacts.
_OUT_OF_ROOM = int(OverflowType.ALL & ~(OverflowType.BADQACC | OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS))


@wp.kernel
def track_demand(
    contacts: wp.array[int], candidates: wp.array[int], rows: wp.array[int], bits: wp.array[int], demand: wp.array[int]
) -> None:
    world = wp.tid()
    if bits[world] & _OUT_OF_ROOM:
        wp.atomic_max(demand, 0, wp.max(contacts[0], candidates[0]))  # one pool holds both
        wp.atomic_max(demand, 1, rows[world])
        wp.atomic_or(demand, 2, bits[world] & _OUT_OF_ROOM)


@wp.func
def _out_of_range(values: wp.array[float]) -> bool:
    for i in range(values.shape[0]):  # noqa: SIM110  (Warp has no generators)
        if not wp.isfinite(values[i]) or wp.abs(values[i]) >= MAX_STATE:
            return True
    return False


@wp.kernel
def flag_faults(
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    bits: wp.array[int],
    blown: wp.array[wp.bool],
    diverged: wp.array[wp.bool],
    overflow: wp.array[wp.bool],
) -> None:
    world = wp.tid()
    blown[world] = (bits[world] & _BAD_ACCELERATION) != 0 or _out_of_range(qpos[world]) or _out_of_range(qvel[world])
    if blown[world]:
        diverged[world] = True
    elif bits[world] & _OUT_OF_ROOM:
        overflow[world] = True
    bits[world] = 0


@wp.kernel
def clear_flags(mask: wp.array[wp.bool], diverged: wp.array[wp.bool], overflow: wp.array[wp.bool]) -> None:
    world = wp.tid()
    if mask[world]:
        diverged[world] = False
        overflow[world] = False


@wp.kernel
def zero_rows(mask: wp.array[wp.bool], values: wp.array2d[float]) -> None:
    world, i = wp.tid()
    if mask[world]:
        values[world, i] = 0.0
