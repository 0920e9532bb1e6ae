"""`fusezoo-sample`: text from the last checkpoint of a language-model run."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from fusezoo.recipes.errors import RecipeError, one_line, require
from fusezoo.recipes.program import prepare_program


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0, or 2 if the run or an option cannot be used."""
    parser = argparse.ArgumentParser(
        prog="fusezoo-sample", description="Prints the prompt and what a trained model makes of it."
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a checkpoint")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    parser.add_argument("--length", type=int, metavar="N", help="tokens (default: the run's)")
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="0 takes the likeliest (default: the run's)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    options = parser.parse_args(arguments)
    prepare_program()
    try:
        length, temperature = options.length, options.temperature
        require((length or 0) >= 0, "--length", length, "0 or more")
        require(0 <= (temperature or 0) < math.inf, "--temperature", temperature, "0 or more")
        require(0 <= options.seed < 2**64, "--seed", options.seed, "from 0 to 2**64 - 1")

        from fusezoo.recipes.language.trained import TrainedModel

        model = TrainedModel(options.run)
        print(
            options.prompt + model.continue_text(options.prompt, length, temperature, options.seed)
        )
    except (RecipeError, OSError) as error:
        print(f"fusezoo-sample: {one_line(error)}", file=sys.stderr)
        return RecipeError.exit_code
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
