"""`segsearch train` and `segsearch export`."""

from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from segsearch.errors import InvalidRequest, ModelUnavailable

DEFAULT_STEP_COUNT = 7000


def train_model(
    datasets: Annotated[
        list[Path],
        typer.Argument(
            help="Directories in the VOC layout, or with images/, masks/, classes.txt and split lists.",
            exists=True,
            file_okay=False,
        ),
    ],
    output: Annotated[Path, typer.Option(help="The checkpoint to write.", dir_okay=False)] = Path("head.pt"),
    concepts: Annotated[
        Path | None, typer.Option(help="The concepts to learn, one per line.", show_default="every class")
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="The list of images to use.", show_default="trainval, or else train")
    ] = None,
    backbone: Annotated[
        Literal["dinov2-small", "resnet50", "resnet101"],
        typer.Option(help="The frozen network under the head."),
    ] = "dinov2-small",
    steps: Annotated[
        int, typer.Option(help="Training steps, of eight images each.", min=1)
    ] = DEFAULT_STEP_COUNT,
    seed: Annotated[
        int, typer.Option(help="The seed of the initial weights and the image order.", min=0)
    ] = 0,
    teacher: Annotated[
        bool, typer.Option("--teacher", help="Label the COCO classes that VOC data lacks with DETR.")
    ] = False,
    close_ups: Annotated[
        bool, typer.Option("--close-ups", help="Augment with crops of rare concepts and pasted objects.")
    ] = False,
    features: Annotated[
        Path | None,
        typer.Option(help="Cache the backbone's and the teacher's outputs here.", file_okay=False),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(
            help="Take the backbone's weights from this directory, not from the hub.",
            envvar="SEGSEARCH_WEIGHTS",
        ),
    ] = None,
) -> None:
    """Train a DeepLabV3+ head on images with segmentation masks."""
    _require_torch()
    from segsearch.core.concepts import read_classes
    from segsearch.vision.onnx_session import Runtime
    from segsearch_workers.training import pipeline

    config = pipeline.TrainingConfig(
        datasets=datasets,
        split=split,
        concepts=read_classes(concepts) if concepts else None,
        backbone=backbone if backbone == "dinov2-small" else f"{backbone}-atrous",
        step_count=steps,
        seed=seed,
        use_teacher=teacher,
        use_augmentation=close_ups,
    )
    # Features take gigabytes, and the system's temporary directory may be in memory.
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        temp_directory = TemporaryDirectory(prefix="features-", dir=output.parent)
    except OSError as error:
        raise InvalidRequest(f"Cannot write to {output.parent}: {error.strerror}.") from error
    with temp_directory:
        result = pipeline.train_model(
            config, Runtime(weights_directory=weights), features or Path(temp_directory.name)
        )
    result.checkpoint.save(output)
    if result.held_out_count:
        point = result.operating_point
        typer.echo(
            f"On {result.held_out_count} held-out images, common things with confidence of at least "
            f"{point.threshold} have precision {point.precision:.3f} and recall {point.recall:.3f}."
        )
    typer.echo(f"Wrote {output}. Export it with: segsearch export {output} DIRECTORY")


def export_model(
    checkpoint: Annotated[
        Path, typer.Argument(help="Written by `segsearch train`.", exists=True, dir_okay=False)
    ],
    directory: Annotated[Path, typer.Argument(help="The model directory to write.", file_okay=False)],
    vectors: Annotated[
        Literal["pooled", "resnet50", "resnet101"],
        typer.Option(help="Embed regions from the segmenter's features, or with a ResNet on crops."),
    ] = "pooled",
    without: Annotated[
        Path | None, typer.Option(help="Concepts to exclude, one per line.", dir_okay=False)
    ] = None,
) -> None:
    """Export a trained head as ONNX, to a model directory that --model loads."""
    _require_torch()
    from segsearch.core.concepts import read_classes
    from segsearch_workers.training.checkpoint import Checkpoint
    from segsearch_workers.training.export import export_model as write_model

    crop_backbone = None if vectors == "pooled" else vectors
    excluded_concepts = read_classes(without) if without else ()
    try:
        write_model(Checkpoint.load(checkpoint), directory, crop_backbone, excluded_concepts)
    except OSError as error:
        raise InvalidRequest(f"Cannot write to {directory}: {error.strerror}.") from error
    typer.echo(f"Wrote {directory}. Use it with: --model {directory.resolve()}")


def _require_torch() -> None:
    if not (find_spec("torch") and find_spec("onnxscript")):
        raise ModelUnavailable("Training and export need torch. Install segsearch with its `train` extra.")
