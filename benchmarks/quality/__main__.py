"""Measure what `adapt` gains on a model that already infills. In bf16 it takes about four hours of one core.

    python -m benchmarks.quality WORK_DIR stand-in   teach SmolLM2-135M to infill, on other code
    python -m benchmarks.quality WORK_DIR arms       compare ways to fine-tune it on one repository, at equal computing
    python -m benchmarks.quality WORK_DIR test       run `adapt` on three other repositories, and pool the gain

The best arm is the one with the lowest loss, unless its exact match is clearly lower than another's. An arm that no
flag of datakit gives must also be clearly better than those that one does. Make the best arm adapt's default before
`test`, which runs `adapt` as it is. With --base, a model that was pretrained on infilling takes the stand-in's place.
Each model and score that is finished in WORK_DIR is kept, so the same command resumes.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.quality.arms import ARMS
from benchmarks.quality.stages import compare_arms, make_stand_in, save, start_process, test_adapt

# These say what to run, or where its inputs are. All other arguments must stay the same within a WORK_DIR.
_CHANGEABLE = ("work", "stage", "arms", "seeds", "workers", "jdk", "clones")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", metavar="WORK_DIR", type=lambda text: Path(text).resolve())
    parser.add_argument("stage", choices=["stand-in", "arms", "test"])
    parser.add_argument("--base", help="a model that already infills. Default: the stand-in")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="what the stand-in is made from")
    parser.add_argument("--stand-in-steps", type=int, default=2400)
    parser.add_argument("--arm-tokens", type=int, default=100_000, help="to train on, in each arm")
    parser.add_argument("--test-steps", type=int, default=800, help="of `adapt`, on each repository")
    parser.add_argument("--samples", type=int, default=1200, help="cursors to score. Long rows get half as many")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="bf16 is faster on some CPUs")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--workers", type=int, default=1, help="processes, with one thread each")
    parser.add_argument("--jdk", type=Path, help="the JDK's sources, a folder for each module. Default: Debian's")
    parser.add_argument("--clones", type=Path, help="a folder with the test repositories. Default: fetch them")
    arguments = parser.parse_args()

    start_process()
    settings = {name: value for name, value in vars(arguments).items() if name not in _CHANGEABLE}
    stamp = arguments.work / "settings.json"
    if not stamp.exists():
        save(stamp, settings)
    elif json.loads(stamp.read_text()) != settings:
        sys.exit(f"{arguments.work} holds a run with other settings: {stamp.read_text()}. Choose another folder.")

    base = arguments.base or make_stand_in(arguments)
    if arguments.stage == "arms":
        compare_arms(base, arguments)
    elif arguments.stage == "test":
        test_adapt(base, arguments)


if __name__ == "__main__":
    main()
