"""How fast and how small the server is, as ratios measured in one run.

    uv run --group bench python benchmarks/speed.py $SQL_ENV_TEST_DATA/spider [SECTION ...]

With no section it prints the speeds of docs/benchmarks.md, which explains each figure. Everything
stays on loopback and ends by itself.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from sql_env.startup import skip_stock_web_ui


def main() -> None:
    skip_stock_web_ui()
    import in_process
    import ratios
    import serving

    every = (
        *(*ratios.TABLE, serving.empty_store, serving.beside_cold, serving.whole_split),
        *(in_process.growth, in_process.kinds),
        *(serving.long_episode, serving.start_up, serving.runaways, serving.sessions, serving.soak),
    )
    sections = {section.__name__: section for section in every}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("spider", type=Path)
    parser.add_argument("sections", nargs="*", choices=[[], *sections], metavar="SECTION")
    parser.add_argument("--cache", help="a folder in which to keep prepared tasks between runs")
    arguments = parser.parse_args()
    with TemporaryDirectory() as empty:
        os.environ["SQL_ENV_CACHE"] = arguments.cache or empty
        if not arguments.sections:
            print(ratios.HEADER)
        for section in [sections[name] for name in arguments.sections] or ratios.TABLE:
            if section not in ratios.TABLE:
                print(f"\n## {section.__name__}", flush=True)
            section(arguments.spider.absolute())


if __name__ == "__main__":
    main()
