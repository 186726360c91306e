"""The commands and their options. Each imports its own work, so that all start quickly."""

from __future__ import annotations

import dataclasses
import io
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

import typer

from .. import __version__
from ..codegen.hosts import HOSTS
from ..codegen.targets import CUDA_ARCHITECTURES, TARGETS, Target, cuda_for
from ..dsl.errors import CompileError
from ..runtime.errors import DeviceError
from .terminal import Failure, report, say

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="fourfold")
    except Failure as failure:
        errors = list(dict.fromkeys(failure.args))
    except (CompileError, DeviceError, OSError) as error:
        errors = [str(error)]
    for message in errors:
        report("error", message)
    sys.exit(1)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"fourfold {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Write a GPU kernel once in Python. Get CUDA C, WGSL, Metal and OpenCL, and run it on any device."""


def _names(option: str, lists: Sequence[str] | None, known: Collection[str]) -> set[str]:
    names = {name.strip().lower() for text in lists or () for name in text.split(",")}
    if unknown := sorted(names.difference(known)):
        message = f"there is no {option} '{unknown[0]}'; the {option}s are {', '.join(known)}"
        raise typer.BadParameter(message, param_hint=f"--{option}")
    return names


def _targets(
    names: Collection[str], subgroups: bool, cuda_arch: int | None, metal_matrices: bool
) -> list[Target]:
    if cuda_arch not in (None, *CUDA_ARCHITECTURES):
        known = " or ".join(map(str, CUDA_ARCHITECTURES))
        raise typer.BadParameter(f"choose {known}, not {cuda_arch}", param_hint="--cuda-arch")
    forms = TARGETS | {"metal": dataclasses.replace(TARGETS["metal"], simdgroup_matrices=metal_matrices)}
    forms |= {"cuda": cuda_for(cuda_arch)} if cuda_arch else {}
    chosen = [target for name, target in forms.items() if name in names]
    return [dataclasses.replace(target, subgroups=True) if subgroups else target for target in chosen]


@app.command("compile")
def _compile(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH", exists=True, help=".py files, .ffir files or folders.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="The folder to write to.")],
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help=f"Some of {','.join(TARGETS)}. Default: all.")
    ] = None,
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help=f"Also write launch code for some of {','.join(HOSTS)}."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; exit 1 if DIR is out of date.")
    ] = False,
    backward: Annotated[
        bool, typer.Option("--backward", help="Also export each kernel's gradient, as NAME_backward.")
    ] = False,
    tuning: Annotated[
        Path | None,
        typer.Option(metavar="FILE", exists=True, dir_okay=False, help="Constants that ff.autotune saved."),
    ] = None,
    subgroups: Annotated[
        bool, typer.Option("--subgroups", help="Use subgroups in WGSL and OpenCL: faster, but not portable.")
    ] = False,
    cuda_arch: Annotated[
        int | None, typer.Option(metavar="80|90", help="Use the matrix units of this CUDA architecture.")
    ] = None,
    metal_matrices: Annotated[
        bool, typer.Option("--metal-matrices", help="Use SIMD-group matrices, which Apple's own GPUs have.")
    ] = False,
) -> None:
    """Export kernels as shader files, with a manifest and a Python module. Needs no device."""
    from .compiling import compile_paths

    targets, hosts = _names("target", target, TARGETS) or set(TARGETS), _names("host", host, HOSTS)
    if "js" in hosts and "wgsl" not in targets:
        raise typer.BadParameter("js runs WGSL, so add wgsl to --target", param_hint="--host")
    if cuda_arch and hosts - {"js"}:
        message = "the C and Rust hosts don't describe tensor maps; read those from the manifest"
        raise typer.BadParameter(message, param_hint="--cuda-arch")
    forms = _targets(targets, subgroups, cuda_arch, metal_matrices)
    compile_paths(paths, forms, out, check, hosts, backward, tuning)


@app.command("ir")
def _ir(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="A .py or .ffir file.")
    ],
    kernel: Annotated[str | None, typer.Option(metavar="NAME", help="Only this kernel.")] = None,
    after: Annotated[str | None, typer.Option(metavar="PASS", help="Run the passes up to this one.")] = None,
) -> None:
    """Print the IR of a file's kernels."""
    from .compiling import ir_text

    # An .ffir file is UTF-8, whatever the terminal is.
    typer.echo(ir_text(file, kernel, after).encode(), nl=False)


@app.command("devices")
def _devices() -> None:
    """List the devices, best first, and say how to get those that are missing."""
    from .devices import show_devices

    show_devices()


@app.command("doctor")
def _doctor(
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this device, as in opencl:1.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="How long to wait for each device.")
    ] = 60,
) -> None:
    """Check each device against NumPy, and say how to fix a missing or faulty driver."""
    from .doctor import run_doctor

    run_doctor(device, timeout)


@app.command("demo")
def _demo(
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="The folder to write to.")] = Path(
        "fourfold-demo"
    ),
) -> None:
    """Compile a kernel to the four targets, and run, check and time it on each device."""
    from .demo import run_demo

    run_demo(out)


@app.command("bench")
def _bench(
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also write JSON here.")
    ] = None,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also draw an SVG chart here.")
    ] = None,
    only: Annotated[str | None, typer.Option(metavar="TEXT", help="Only cases whose name has this.")] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this device, as in opencl:1.")
    ] = None,
) -> None:
    """Time the op library against its peers."""
    from ..bench import run

    if json and chart and json.resolve() == chart.resolve():
        raise typer.BadParameter("it is the same file as --json", param_hint="--chart")
    raise typer.Exit(run(json, only, device, chart))
