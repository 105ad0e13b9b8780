"""The diagnostics' results, for people."""

from collections.abc import Sequence
from typing import Any


def bench(name: str, result: dict[str, Any]) -> None:
    print(f"{name} on {result['backend']} ({result['device']})")
    if "fault" in result:
        print(f"  No speed is given, since the simulation is not sound. {result['fault']}")
        return
    points, compiling = result["points"], result["compile_seconds"]
    starting = result["first_start_seconds"] - compiling
    print(f"  The first env started in {starting:.1f} s, and compiled for {compiling:.1f} s.")
    columns = {
        "envs": ("num_envs", "{:,}"),
        "env steps/s": ("env_steps_per_second", "{:,.0f}"),
        "physics steps/s": ("physics_steps_per_second", "{:,.0f}"),
        "real time": ("real_time_factor", "{:,.0f}x"),
        "of bare engine": ("share_of_bare_engine", "{:.2f}"),
        "host reads": ("host_reads_per_step", "{:g}"),
        "start, s": ("start_seconds", "{:.1f}"),
    }
    rows = [
        [_cell(form, x[key]) for key, form in columns.values()] + [f"{x['memory_bytes'] / 1e6:,.0f}"] for x in points
    ]
    table([[*columns, "memory, MB"], *rows], left=())
    last = points[-1]
    parts = ", ".join(f"{name} {1e3 * x:.2f}" for name, x in last["segment_seconds"].items() if x >= 5e-6)
    print(f"  A step of {last['num_envs']:,} envs, in ms: {parts}.")
    for kind, used in last["usage"].items():
        print(f"  Peak {kind.replace('_', ' ')} per env: {used['peak']:,.6g}{_cell(' of {:,.0f}', used['room'], '')}.")
    for note in result["notes"]:
        print(f"  Note: {note}")
    if len(points) > 1:
        enough = result["stops_paying_at"]
        print(f"  More than {enough:,} envs add under 10%." if enough else "  More envs still pay at the largest size.")
    if result["fits_in_memory"]:
        print(f"  About {result['fits_in_memory']:,} would fit in free memory, without a learner.")
    else:
        print("  These envs take too little memory to tell how many would fit. Raise num_envs.")


def tune(result: dict[str, Any]) -> None:
    shares = ", ".join(f"{stage} {share:.0%}" for stage, share in result["time_shares"].items())
    pairs = result["collisions"]
    print(f"Where the C engine's time goes: {shares}.")
    print(f"Pairs that can collide: {pairs['generated_pairs']} from contype and conaffinity.")
    for group, count in list(pairs["generated_by_group"].items())[:10]:
        print(f"  {count:>6}  {group}")
    if pairs["explicit_pairs"]:
        print(f"  and {pairs['explicit_pairs']} explicit <pair>s. These add to the others, and do not replace them.")
    hulls = ", ".join(f"{mesh} ({size} vertices)" for mesh, size in result["costly_meshes"].items())
    print(f"Costly collision meshes: {hulls or 'none'}.")
    print(f"MuJoCo Warp: {result['warp_refuses'] or 'takes this model.'}")
    if "fault" in result:
        print(result["fault"])
        return
    table([["speed-up", "drift, m", "drift, rad", "verdict", "change"], *map(_trial, result["trials"])], left=(3, 4))
    print(f"The original runs at {result['real_time_factor']:,.0f}x real time on {result['backend']}, over all envs.")
    if best := result["best"]:
        drift = "{metres:.4f} m and {radians:.4f} rad".format(**best["drift"])
        print(f"Wrote {result['out']}. Measured again, with other controls:")
        print(f"{best['speed_up']:.1f}x as fast, and within {drift} over half a second.")
        print("".join(f"  {change}\n" for change in best["changes"]), end="")
    else:
        print("No safe change is faster, so no file was written.")


def replay(result: dict[str, Any]) -> None:
    what = "The physics diverged" if result["source"] == "physics" else f"A non-finite {result['source']}"
    print(f"{what} at step {result['step']} in env {result['env']}, on {result['backend']}.")
    if result["recorded_steps"]:
        print("Steps {} to {} were rerun in plain MuJoCo, in double precision.".format(*result["recorded_steps"]))
    if first := result["first_wrong"]:
        where = [
            f"step {first['step']}",
            _cell("substep {}", first["substep"], ""),
            _cell("joint {!r}", first["joint"], ""),
        ]
        where += ["the contact of " + " and ".join(first["contact"])] if first["contact"] else []
        print(f"It first went wrong in {', '.join(filter(None, where))}: {first['cause']}.")
    print("The C engine fails too." if result["c_engine_fails"] else "The C engine does not fail.")
    if not first:
        print("So the cause is the backend's precision or its solver. Try a smaller sim_dt, or backend=mujoco.")


def _trial(trial: dict[str, Any]) -> list[str]:
    drift = [f"{x:.4f}" if trial["stable"] else "-" for x in (trial["drift"] or {"m": 0, "rad": 0}).values()]
    return [_cell("{:.2f}x", trial["speed_up"]), *drift, trial["verdict"], " + ".join(trial["changes"])]


def _cell(form: str, value: Any, missing: str = "-") -> str:
    return missing if value is None else form.format(value)


def table(rows: list[list[str]], left: Sequence[int]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        print(f"  {'  '.join(cells)}".rstrip())
