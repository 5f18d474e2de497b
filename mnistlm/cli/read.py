"""`mnistlm read`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mnistlm.cli import options, output
from mnistlm.errors import InputError

if TYPE_CHECKING:
    from mnistlm.ocr.sources import ImageSource


def run_command(
    model_path: options.ModelArgument,
    input_paths: Annotated[
        list[Path],
        Argument(metavar="IMAGE...", readable=False, help="Photos, scans, or directories of them."),
    ],
    pattern: Annotated[
        str | None,
        Option(metavar="REGEX", help="Decode each line as the most probable text that matches."),
    ] = None,
    turn: Annotated[
        float | None,
        Option(
            metavar="DEGREES",
            help="Rotate each image clockwise by this angle; 0 leaves it as it is.",
            show_default="until upright",
        ),
    ] = None,
    annotate: Annotated[
        Path | None,
        Option(metavar="PATH", help="Draw boxes and labels to a .png file, or into a directory."),
    ] = None,
    threads: options.ThreadsOption = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Detect and recognize the lines of text in images.

    \b
    mnistlm read reader photo.jpg
    mnistlm read reader postcodes/ --pattern '[0-9]{5}'
    mnistlm read runs/default page.jpg --annotate boxes.png --json
    """
    from mnistlm import api
    from mnistlm.ocr.sources import collect_sources
    from mnistlm.visualization.ocr import draw_annotations, page_to_json, print_page

    sources = collect_sources(input_paths)
    annotation_paths = _resolve_annotation_paths(annotate, sources) if annotate else []
    pages = api.load(model_path, threads=threads).read_each(sources, pattern, turn=turn)
    json_pages = []
    error_messages = []
    for index, page in enumerate(pages):
        if page.error:
            error_messages.append(page.error)
        elif annotate:
            output.write_png(annotation_paths[index], draw_annotations(page))
        if as_json:
            json_pages.append(page_to_json(page))
        else:
            print_page(page, show_source=len(sources) > 1)
    if as_json:
        output.print_json(json_pages)
    output.exit_on_input_errors(error_messages)


def _resolve_annotation_paths(target: Path, sources: Sequence["ImageSource"]) -> list[Path]:
    """Return a writable PNG path for each source. A `target` with no suffix is a directory."""
    from mnistlm.imaging import ImageFile

    files = [source.content.file for source in sources if isinstance(source.content, ImageFile)]
    if target.suffix and not target.is_dir():
        if target.suffix.lower() != ".png":
            raise InputError(f"--annotate must be a .png file or a directory, got {target}")
        if len(files) > 1:
            raise InputError(
                f"--annotate must be a directory for {len(files):,} images, got {target}"
            )
        paths = [target]
    else:
        target.mkdir(parents=True, exist_ok=True)
        stems = [Path(file.name).stem for file in files]
        paths = [target / f"{number}-{stem}.png" for number, stem in enumerate(stems, 1)]
    input_paths = {file.path for file in files}
    for path in paths:
        output.check_png_writable(path, input_paths)
    return paths
