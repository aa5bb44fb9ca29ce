"""Does what the command line asks."""

import argparse
import contextlib
import json
import sys

from rich.console import Console

from fxquant.cli.inputs import example_from
from fxquant.cli.loading import load_model
from fxquant.errors import Error, ModelError
from fxquant.match.registry import Library, load_patterns
from fxquant.preparation.prepare import auto_prepare
from fxquant.report import Report, catalog, page, report_on, terminal, wording
from fxquant.report.overview import integers_of
from fxquant.report.timing.clock import Timing
from fxquant.report.timing.inference import benchmark
from fxquant.report.timing.training import profile
from fxquant.spec import targets
from fxquant.spec.config import Config
from fxquant.tuning.outcome import Outcome
from fxquant.util import files
from fxquant.util.terminal import table


def run(options: argparse.Namespace) -> int:
    console = Console(width=None if sys.stdout.isatty() else 240)
    chosen = [targets.resolve(name) for name in options.target]
    patterns = [pattern for path in options.patterns for pattern in load_patterns(path)]
    if options.list_ops or options.list_patterns:
        everything = chosen or [targets.resolve(name) for name in targets.builtin_names()]
        tables = [catalog.op_table(everything)] * options.list_ops
        tables += [catalog.pattern_table(Library(patterns))] * options.list_patterns
        for header, rows in tables:
            if options.json:
                print(json.dumps([dict(zip(header, row, strict=True)) for row in rows], indent=2))
            else:
                console.print(table(header, rows))
        return 0
    if (options.profile or options.benchmark) and not options.input:
        raise ModelError(
            "--profile and --benchmark run the model. Add --input, such as 1x3x224x224."
        )
    if options.check_export and not options.input:
        raise ModelError("--check-export runs the model. Add --input, such as 1x3x224x224.")
    if options.html and len(chosen) > 1:
        raise Error("--html shows one target. Give --target once.")
    config = Config.from_toml(options.config) if options.config else None
    with contextlib.redirect_stdout(sys.stderr):  # what the model prints must not spoil the JSON
        model = load_model(options.model, options.arg, options.weights, options.allow_pickle)
        example = example_from(options.input, model)
        prepared = [
            auto_prepare(model, example, t, config, patterns)
            for t in chosen or [targets.resolve("onnxruntime")]
        ]
        reports = [
            report_on(each, example, options.check_export, tries_python=True) for each in prepared
        ]
        measures = [profile] * options.profile + [benchmark] * options.benchmark
        timings = [[measure(model, each, example) for measure in measures] for each in prepared]
    if options.html:
        write_page(reports[0], timings[0], options.html)
    if options.json:
        data = [
            r.to_dict() | {t.key: t.to_dict() for t in ts}
            for r, ts in zip(reports, timings, strict=True)
        ]
        print(json.dumps(data[0] if len(data) == 1 else data, indent=2))
    else:
        if len(reports) > 1:
            console.print(terminal.side_by_side([(r.summary, r.ops) for r in reports], options.all))
        else:
            console.print(terminal.whole(reports[0].summary, reports[0].ops, options.all))
        for timing in (timing for each in timings for timing in each):
            console.print("", timing.renderable())
    return 0 if options.fail_under is None else max(_gate(r, options.fail_under) for r in reports)


def write_page(
    report: Report, timings: list[Timing], path: str, outcome: Outcome | None = None
) -> None:
    try:
        files.write_text(path, page.render(report.summary, report.ops, None, outcome, timings))
    except OSError as error:
        raise Error(f"--html {path} cannot be written: {error.strerror}.") from error


def _gate(report: Report, percent: float) -> int:
    summary = report.summary
    share, of = summary["int8_mac_share"], "multiply-accumulates"
    if summary["runtime"] is not None:
        share, of = summary["runtime"]["int8_mac_share"], "executed multiply-accumulates"
    if share is None:
        share, of = summary["int8_weight_share"], "weights (no --input was given)"
    if 100 * share >= percent:
        return 0
    print(
        f"{summary['target']}: {wording.percent(share)} of the {of} are in "
        f"{integers_of(summary)}, under {percent:g}%.",
        file=sys.stderr,
    )
    return 1
