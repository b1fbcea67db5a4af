"""Call the API through a generated client: use_client.py URL KEY IMAGE"""

import json
import sys
from io import BytesIO
from pathlib import Path

from segsearch_client import AuthenticatedClient, Client, models
from segsearch_client.api.collections import list_collections
from segsearch_client.api.images import add_image, add_images, delete_image, get_image, get_thumbnail
from segsearch_client.api.search import confirm, query, search
from segsearch_client.types import File

url, key, path = sys.argv[1:]
client = AuthenticatedClient(url, key)
metadata = {"by": "python", "tags": ["é", None, True]}


def open_file():
    return File(BytesIO(Path(path).read_bytes()), "image.jpg")


def get_result_ids(page):
    return [result.image_id for result in page.results]


new_image = models.NewImage(open_file(), id="python/1", metadata=models.NewImageMetadata.from_dict(metadata))
added_image = add_image.sync(client=client, body=new_image)
assert added_image.metadata.to_dict() == metadata
batch_metadata = [models.NewImagesMetadataItem.from_dict({"by": "python batch"})]
batch = add_images.sync(client=client, body=models.NewImages([open_file()], ["python/2"], batch_metadata))
assert batch.items[0].status == "added"

session = query.sync(client=client, body=models.QueryPhoto(file=open_file()))
metadata_filter = models.ConfirmationFilterType0.from_dict({"by": "python"})
confirmation = models.Confirmation(concepts=[session.candidates[0].concept], filter_=metadata_filter)
page = confirm.sync(session.session_id, client=client, body=confirmation)
problem = confirm.sync("expired", client=client, body=confirmation)

search_filter = models.SearchFilter.from_dict({"by": "python batch"})
for body in models.Search(file=open_file()), models.Search(concepts=["cat"], strict=True):
    body.filter_ = search_filter
    assert get_result_ids(search.sync(client=client, body=body)) == ["python/2"]
assert get_thumbnail.sync("python/2", client=client).payload.read(2) == b"\xff\xd8"
assert delete_image.sync_detailed("python/2", client=client).status_code == 204
assert get_image.sync("python/2", client=client).code == "not_found"
assert list_collections.sync(client=Client(url)).code == "unauthorized"

print(json.dumps([added_image.status, page.concepts, get_result_ids(page), problem.code]))
