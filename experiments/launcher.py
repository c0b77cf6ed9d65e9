"""The flags and the start-up that both studies share."""

from collections.abc import Callable

from absl import app, flags, logging
from ml_collections import config_flags

from trackjax.commands import enable_compilation_cache
from trackjax.errors import InputError

CONFIG = config_flags.DEFINE_config_file("config", None, "the study's file in configs/, or one like it")
WORKDIR = flags.DEFINE_string("workdir", None, "the folder for models, metrics.json and report.html", required=True)
ONLY = flags.DEFINE_list("only", None, "trains these of config.runs and writes no report, to share the work out")


def chosen_runs(needed: list[str] | None = None) -> list[str]:
    """Returns the names of the runs to make. Without --only that is all, which must include those `needed`."""
    runs = list(CONFIG.value.runs)
    if unknown := set(ONLY.value or needed or ()) - set(runs):
        raise app.UsageError(f"there is no run {min(unknown)}; choose from {', '.join(runs)}")
    return ONLY.value or runs


def run(main: Callable[[], None]) -> None:
    def start(_: list[str]) -> None:
        logging.set_verbosity(logging.WARNING)
        enable_compilation_cache()
        try:
            main()
        except InputError as error:
            raise SystemExit(str(error)) from error

    flags.mark_flag_as_required("config")
    app.run(start)
