"""TeNPy's DMRG sweeps on its own matrix-vector products, and on ours as examples/dmrg.py sets them. It needs TeNPy.

    python benchmarks/dmrg_sweeps.py --model hubbard --bond 200

A state is first grown to the bond. Each contestant then makes one sweep from a copy of it, with all planning and
conversions, and at most four Lanczos steps for each pair of sites. TeNPy runs with and without combined legs.
"""

import runpy
import time
import warnings
from pathlib import Path
from typing import Any

import harness
import tenpy

import tensorops as to

Engine = runpy.run_path(str(Path(__file__).parents[1] / "examples/dmrg.py"))["Engine"]
CONTESTANTS = {
    "tenpy": (tenpy.TwoSiteDMRGEngine, False),
    "tenpy, combined": (tenpy.TwoSiteDMRGEngine, True),
    "tensorops": (Engine, False),
}


def cylinder(name: str, length: int) -> tuple[Any, Any]:
    """A model on a cylinder of width 4, and its Néel state."""
    lattice = {"lattice": "Square", "Lx": length, "Ly": 4, "bc_y": "cylinder", "bc_MPS": "finite"}
    if name == "hubbard":
        model = tenpy.FermiHubbardModel({**lattice, "U": 4.0})
    else:
        model = tenpy.SpinModel({**lattice, "conserve": "Sz"})
    return model, tenpy.MPS.from_lat_product_state(model.lat, [[["up"], ["down"]], [["down"], ["up"]]])


def sweep(who: str, model: Any, state: Any, bond: int, mixer: bool = False) -> tuple[float, float]:
    """Gives the seconds and the energy."""
    kind, combine = CONTESTANTS[who]
    options = {"combine": combine, "mixer": mixer, "diag_method": "lanczos", "lanczos_params": {"N_max": 4}}
    engine = kind(state, model, {**options, "trunc_params": {"chi_max": bond, "svd_min": 1e-14}})
    engine.mixer_activate()
    to.cache_clear()
    start = time.perf_counter()
    engine.sweep()
    seconds = time.perf_counter() - start
    engine.mixer_cleanup()
    return seconds, engine.update_stats["E_total"][-1]


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--model", choices=("heisenberg", "hubbard"), default="heisenberg")
    parser.add_argument("--bond", type=int, default=200)
    parser.add_argument("--length", type=int, help="of the cylinder; 8 for Heisenberg's model and 4 for Hubbard's")
    given = parser.parse_args()
    warnings.filterwarnings("ignore", module="tenpy")
    model, state = cylinder(given.model, given.length or (4 if given.model == "hubbard" else 8))
    for share in (16, 8, 4, 2, 1):
        sweep("tensorops", model, state, max(4, given.bond // share), mixer=share > 4)
    results = {who: sweep(who, model, state.copy(), given.bond) for who in CONTESTANTS}
    for who, (seconds, energy) in results.items():
        print(f"{who:16} {seconds:7.2f} s a sweep at a bond of {max(state.chi)}, energy {energy:.9f}")
        assert abs(energy - results["tenpy"][1]) < 1e-7 * abs(energy)


if __name__ == "__main__":
    main()
