"""`disagg serve --dry-run` in this process."""

from disagg.launcher import dry_run as launcher
from disagg.planner.options import PlanOptions


def dry_run(config, **options):
    return launcher.dry_run(config, PlanOptions(**options))
