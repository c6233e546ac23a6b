"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import re
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track

from .export import NAME, installed_package
from .rocm import wrong_torch
from .tasks import MODEL

app = typer.Typer(no_args_is_help=True, add_completion=False)
Device = Annotated[str, typer.Option(help="A torch device, such as cuda:1.")]
DEMO_PROMPT = "Write bubble sort in Python."  # SmolLM2's answer has no near tie, which rounding could tip


@contextmanager
def _plain_errors() -> Iterator[None]:
    """What the user can mend gets a message, not a traceback."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError) as error:
        extra = "chart" if getattr(error, "name", None) == "matplotlib" else "models"
        hint = f". Install it with the `{extra}` extra: pip install '.[{extra}]'"
        typer.echo(f"Error: {error}{hint * isinstance(error, ModuleNotFoundError)}", err=True)
        raise typer.Exit(2) from error


def _require_right_torch(device: str = "cuda") -> None:
    if not device.startswith("cpu") and (problem := wrong_torch()):
        raise ValueError(problem)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"{NAME} {runpy.run_path(str(installed_package() / '_version.py'))['__version__']}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Prebuilt GPU kernels for LLM decoding."""


@app.command()
def demo(
    model: Annotated[str, typer.Option(help="A model id or folder.")] = MODEL,
    prompt: str = DEMO_PROMPT,
    tokens: Annotated[int, typer.Option(min=1, help="How many to generate, at most.")] = 64,
) -> None:
    """Generate text before and after `accelerate`, and print tokens/s and the paths that ran."""
    from .demo import demo

    with _plain_errors():
        demo(model, prompt, tokens)


@app.command()
def export(folder: Path) -> None:
    """Write the Hub kernel's tree, with digests, to FOLDER/build."""
    from .export import export

    with _plain_errors():
        for variant, targets in export(folder).items():
            typer.echo(f"{folder / 'build' / variant}: {', '.join(targets) or 'no binaries'}")


@app.command()
def publish(
    repo: Annotated[str, typer.Argument(metavar="ORG/NAME", help="A kernel repository; created if there is none.")],
    tree: Annotated[
        Path | None, typer.Option(help="A folder that `export` wrote.", show_default="the installed package")
    ] = None,
    private: Annotated[bool, typer.Option("--private", help="Create the repository as a private one.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Verify the tree, and ask no server.")] = False,
) -> None:
    """Verify a tree with every target, and upload it to the Hub in one commit, with the card."""
    with _plain_errors():
        from .publish import BRANCH, release_files, upload

        files = release_files(repo, tree)
        summary = f"{len(files)} files, {sum(map(len, files.values())) / 1e6:.1f} MB, to branch {BRANCH} of {repo}"
        if dry_run:
            typer.echo(f"Would publish {summary}.")
        else:
            typer.echo(f"Published {summary}: commit {upload(repo, files, private=private)}")


@app.command()
def check(device: Device = "cuda") -> None:
    """Run every binary for this GPU against fp64, and print a report fit for a bug tracker."""
    import skinny_kernels

    with _plain_errors():
        _require_right_torch(device)
        report = skinny_kernels.check(device, progress=lambda steps: track(steps, "Checking"))
    typer.echo(report)
    raise typer.Exit(0 if report.passed else 1)


@app.command()
def tune(
    shapes: Annotated[list[str] | None, typer.Argument(help="Weight shapes as NxK, such as 6144x4096.")] = None,
    model: Annotated[str | None, typer.Option(help="A model id or folder, whose config gives the shapes.")] = None,
    rows: Annotated[list[int], typer.Option(help="Row counts; repeat the option.")] = [1, 8, 16, 32, 64],  # noqa: B006
    formats: Annotated[list[str], typer.Option("--format", help="bf16, fp16, fp8, bf16-fp8, ...")] = ["bf16"],  # noqa: B006
    workspace_mib: Annotated[
        int | None, typer.Option(help="Skip candidates that need more.", show_default="128")
    ] = None,
    device: Device = "cuda",
) -> None:
    """Time the ways to run a GEMM, or a model's whole step, on this GPU. Later runs use the fastest."""
    import skinny_kernels

    with _plain_errors():
        _require_right_torch(device)
        report = skinny_kernels.tune(
            [_shape(text) for text in shapes or ()],
            model=model,
            rows=rows,
            formats=formats,
            workspace_mib=workspace_mib,
            device=device,
            progress=lambda steps: track(steps, "Tuning"),
        )
    typer.echo(report)
    raise typer.Exit(1 if any(result.wrong for result in report.results) else 0)


def _shape(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)[xX](\d+)", text)):
        raise ValueError(f"{text!r} is not a shape; write NxK, such as 6144x4096")
    return int(found[1]), int(found[2])


@app.command()
def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            help="By default gemm, rows, host, mlp and generate. Also: calls, lowbit, bitserial, interfaces, sweep, "
            "tuned."
        ),
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Also write every figure to this file.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Also draw the chart, to this .svg or .png file.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="Another build's export, to time in turn with this one.")
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(help="Leave out a slow part: peers, compiled, Humming, GemLite, stock or tune. Repeatable."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="In generate and calls, the cases with this in their name. Repeatable.")
    ] = None,
) -> None:
    """Time the exported package beside the peers that are installed, and beside the floor."""
    from .bench.headlines import all_headlines
    from .bench.run import run

    with _plain_errors():
        _require_right_torch()
        if chart:
            from .bench.chart import draw  # first, so that a missing library shows at once
        figures = run(suites or ["gemm", "rows", "host", "mlp", "generate"], json, baseline, skip or [], only or [])
        if chart:
            draw(all_headlines(figures), chart)
    raise typer.Exit(1 if figures.get("failures") else 0)


@app.command()
def chart(
    figures: Annotated[list[Path], typer.Argument(help="Files that `bench --json` wrote.")],
    output: Annotated[Path, typer.Argument(help="An .svg or .png file.")],
) -> None:
    """Draw our speed over the best peer's from saved figures. Needs no GPU."""
    from .bench.headlines import all_headlines
    from .bench.run import read_figures

    with _plain_errors():
        from .bench.chart import draw

        draw(all_headlines(read_figures(figures)), output)
