"""Schema of `model.json`, the manifest of a model directory. docs/models.md describes each field."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from segsearch.core.concepts import normalise_concept_name
from segsearch.errors import ModelUnavailable
from segsearch.vision.backbones import BACKBONES
from segsearch.vision.preprocessing import IMAGENET_MEAN, IMAGENET_STD

MANIFEST_FILE_NAME = "model.json"
BUILT_IN_DIRECTORY = Path(__file__).parent / "models"


def list_built_in_models() -> list[str]:
    return sorted(path.parent.name for path in BUILT_IN_DIRECTORY.glob(f"*/{MANIFEST_FILE_NAME}"))


def _resolve_model_file(path: Path, info: ValidationInfo) -> Path:
    assert isinstance(info.context, Path)
    path = info.context / path
    if not path.is_file():
        raise ValueError(f"file {path} does not exist")
    return path


def _validate_backbone_name(name: str) -> str:
    if name not in BACKBONES:
        raise ValueError(f"{name!r} is not one of {', '.join(BACKBONES)}")
    return name


def _resolve_built_in_section(field_name: str) -> BeforeValidator:
    """Return a validator that replaces a built-in model's name with that model's section `field_name`."""

    def resolve_section(section: object) -> object:
        if not isinstance(section, str):
            return section
        if section not in list_built_in_models():
            raise ValueError(f"expected an object or one of {', '.join(list_built_in_models())}")
        return getattr(read_manifest(BUILT_IN_DIRECTORY / section), field_name)

    return BeforeValidator(resolve_section)


ModelFile = Annotated[Path, AfterValidator(_resolve_model_file)]
BackboneName = Annotated[str, AfterValidator(_validate_backbone_name)]
Threshold = Annotated[float, Field(gt=0, le=1)]
SideLength = Annotated[int, Field(ge=16, le=2048)]


class ManifestSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class SegmenterSpec(ManifestSection):
    graph: ModelFile
    classes: ModelFile
    scenery: tuple[str, ...] | None = None
    threshold: Threshold = 0.5
    thresholds: dict[Annotated[str, AfterValidator(normalise_concept_name)], Threshold] = {}
    backbone: BackboneName | None = None
    size: tuple[SideLength, SideLength] | None = None
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = IMAGENET_STD

    @model_validator(mode="after")
    def _validate_input_type(self) -> Self:
        if (self.backbone is None) == (self.size is None):
            raise ValueError(
                'set exactly one of "size" (graph takes pixels) and "backbone" (graph is a head)'
            )
        return self


class PooledSpec(ManifestSection):
    kind: Literal["pooled"]
    backbone: BackboneName
    projection: ModelFile | None = None


class CropsSpec(ManifestSection):
    kind: Literal["crops"]
    backbone: BackboneName


class JointSpec(ManifestSection):
    kind: Literal["siglip2-base"]
    look_alikes: Annotated[PooledSpec, _resolve_built_in_section("vectors")]
    projection: ModelFile

    @property
    def backbone(self) -> str:
        return self.look_alikes.backbone


class Manifest(ManifestSection):
    segmenter: Annotated[SegmenterSpec, _resolve_built_in_section("segmenter")]
    vectors: Annotated[
        PooledSpec | CropsSpec | JointSpec, Field(discriminator="kind"), _resolve_built_in_section("vectors")
    ]


def read_manifest(model_directory: Path) -> Manifest:
    path = model_directory / MANIFEST_FILE_NAME
    try:
        return Manifest.model_validate_json(path.read_text(encoding="utf-8-sig"), context=model_directory)
    except (OSError, UnicodeDecodeError) as error:
        raise ModelUnavailable(f"Cannot read the model manifest {path}: {error}") from error
    except ValidationError as error:
        messages = (
            f"{'.'.join(map(str, detail['loc'])) or 'root'}: {detail['msg'].removeprefix('Value error, ')}"
            for detail in error.errors()
        )
        raise ModelUnavailable(f"{path} is not valid. {'; '.join(messages)}.") from error
