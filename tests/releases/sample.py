"""Write VERSION.zip, which every later version must open: python -m tests.releases.sample

The archive contains a data directory, its backup, and `contents.json`, which records what this version
read from both. Write it as the last step before a release, and never regenerate it. The images are from
scikit-image, all CC0 or in the public domain: the coffee by Rachel Michetti, the cat by Stéfan van der
Walt, the astronaut by NASA and the rocket by SpaceX.
"""

import hashlib
import json
import shutil
from dataclasses import astuple
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.search_methods import Features
from segsearch.core.uploads import Upload
from segsearch.db.backup import create_backup
from segsearch.schemas import SearchOptions
from segsearch.services.concepts import LabelledBox
from segsearch.settings import Settings
from segsearch.tree.types import TreeParameters
from tests.support.sample_images import load_image

SAMPLE_DIRECTORY = Path(__file__).parent
CURRENT_SAMPLE_PATH = SAMPLE_DIRECTORY / f"{version('segsearch')}.zip"


def make_small_jpeg(name, trim=0):
    image = load_image(name).crop((trim, 0, *load_image(name).size))
    image.thumbnail((320, 320))
    image.save(file := BytesIO(), "JPEG")
    return file


def populate_tables(services):
    """Insert at least one row into every table, and return the API key secrets."""
    repositories, add_image = services.repositories, services.ingest_pipeline.add_image
    add_image(
        "default", Upload(make_small_jpeg("cat"), "pets/été cat.jpg", {"tags": ["pet"], "size": {"cm": 30.5}})
    )
    add_image(
        "default",
        Upload(make_small_jpeg("astronaut-and-cat"), "both", {"price": 9}, source="ab/cd", version_tag="1"),
    )
    add_image("default", Upload(make_small_jpeg("rocket"), "deleted"))
    services.images.delete_image("default", "deleted")
    repositories.trees.set_parameters(repositories.collections.get("default"), TreeParameters(8, 2, 4))
    services.collections.rebuild_tree("default")
    add_image("default", Upload(make_small_jpeg("astronaut"), "later than the tree", {"price": 20}))
    services.search_service.confirm_query(
        "default",
        services.search_service.create_query("default", "both").session_id,
        SearchOptions(concepts=["cat"]),
    )
    services.search_service.concept_selector.flush_counts()

    services.collections.create_collection("shop")
    services.signature_service.set_features("shop", Features("harris", "hog"))
    for image_id, file in {
        "00417": make_small_jpeg("coffee"),
        "00418": make_small_jpeg("coffee", 20),
        "9": make_small_jpeg("rocket"),
    }.items():
        add_image("shop", Upload(file, image_id, {"new": image_id == "9"}))
    services.concept_trainer.teach_concept(
        "shop", "espresso", [LabelledBox("00417", (80, 5, 230, 170)), LabelledBox("9", is_positive=False)]
    )
    services.collections.rebuild_tree("shop")

    secrets = [
        repositories.api_keys.create(*key)
        for key in [("admin", None, 99), ("read", "shop", 5), ("write", None, 1)]
    ]
    repositories.api_keys.revoke(secrets[-1])
    return secrets


def collect_contents(services, secrets):
    """Return the immutable user data as "gave", and the model output, which only `reindex` may change, as
    "saw"."""
    repositories = services.repositories
    keys = [
        key and [key.scope, key.collection, key.rate_limit]
        for key in map(repositories.api_keys.find_by_secret, secrets)
    ]
    user_data, model_output = {"keys": keys}, {}
    for collection in repositories.collections.list_all():
        name, records = collection.name, services.images.list_images(collection.name, 99, None).items
        features = services.signature_service.get_status(name)
        user_data[name] = {
            "photos": [[r.image_id, r.sha256, r.width, r.height, r.metadata, r.source] for r in records],
            "pixels": [
                hashlib.sha256(services.images.get_thumbnail(name, r.image_id, large=True)).hexdigest()
                for r in records
            ],
            "taught": {
                concept: [
                    [e.box, e.fits] for e in repositories.custom_concepts.list_examples(collection, concept)
                ]
                for concept in collection.taught
            },
            "habits": repositories.concept_statistics.get_counts(collection),
            "shape": astuple(repositories.trees.get_parameters(collection))[:3],
            "features": [features.detector, features.descriptor],
        }
        tree = services.collections.summarise_tree(name)
        model_output[name] = {
            "regions": [[r.concepts, r.boxes] for r in records],
            "subsets": [concept_set.subsets for concept_set in tree.sets],
            "nodes": [[node.concepts, node.images] for node in tree.nodes],
        }
    return json.loads(json.dumps({"secrets": secrets, "gave": user_data, "saw": model_output}))


def main():
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        with open_embedded_services(Settings.model_construct(data=directory / "data")) as services:
            secrets = populate_tables(services)
            (directory / "contents.json").write_text(
                json.dumps(collect_contents(services, secrets), indent=1)
            )
            create_backup(services.repositories.database, directory / "backup")
        shutil.make_archive(CURRENT_SAMPLE_PATH.with_suffix(""), "zip", directory)


if __name__ == "__main__":
    main()
