"""What the project's own programs do before they import OpenEnv."""

import sys


def skip_stock_web_ui() -> None:
    """Keep OpenEnv from loading gradio, which costs seconds and 160 MB for a page we replace.

    OpenEnv treats gradio as optional, and a None entry makes its import fail as if absent.
    Only entry points call this: a library must not hide a package from its host program.
    """
    sys.modules.setdefault("gradio", None)  # type: ignore[arg-type]
