"""Writes generated worlds in GraphLog's folder layout."""

import argparse

from pydantic import ValidationError

from orchestration import InputError, files
from trainables.graphlog.generation import GROUPS, write_worlds
from trainables.graphlog.settings import Generation


def main() -> None:
    parser = argparse.ArgumentParser("python -m trainables.graphlog", description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--worlds", nargs="+", choices=GROUPS, default=list(GROUPS), metavar="rule_N")
    for name, field in Generation.model_fields.items():
        parser.add_argument(f"--{name}", type=int, default=field.default)
    given = vars(parser.parse_args())
    folder, names = given.pop("folder"), given.pop("worlds")
    try:
        if files.info(folder).is_file or files.listing(folder):
            parser.error(f"{files.without_credentials(folder)} is in use. Name a new or empty folder.")
        write_worlds(folder, names, Generation(**given))
    except ValidationError as error:
        parser.error("; ".join(f"--{problem['loc'][0]}: {problem['msg']}" for problem in error.errors()))
    except (InputError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
